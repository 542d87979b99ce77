//! The one converter: a cell's text to JSON, by its field's type.
