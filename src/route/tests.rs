//! What routes make of records, with no server.
