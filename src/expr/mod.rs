//! The expression language: parse a template, compile it against a schema, evaluate it.
