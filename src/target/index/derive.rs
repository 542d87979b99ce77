//! The mapping that suits a field's type.

use serde_json::{Value, json};

use crate::record::FieldType;
use crate::target::Dialect;

/// As the cluster's own dynamic mapping has it.
const TEXT_KEYWORD_CHARS: u32 = 256;
/// A longer value could pass Lucene's 32,766 bytes for a term, and fail its whole document.
const KEYWORD_CHARS: u32 = 8191;

impl Dialect {
    /// `None` leaves the field to dynamic mapping.
    pub fn mapping_of(&self, kind: &FieldType) -> Option<Value> {
        use FieldType::*;
        let name = match kind {
            Boolean => "boolean",
            Int16 => "short",
            Int32 => "integer",
            Int64 => "long",
            Float32 | Vector | SparseVector => "float",
            Float64 | Decimal | Money { .. } => "double",
            // The default format reads every form that is written, signed years too.
            Instant | LocalTimestamp | Date => "date",
            Bytes => "binary",
            Text => {
                let name = if self.keyword { "text" } else { "string" };
                return Some(
                    json!({"type": name, "fields": {"keyword": self.keyword_up_to(TEXT_KEYWORD_CHARS)}}),
                );
            }
            Keyword => return Some(self.keyword_up_to(KEYWORD_CHARS)),
            Array { element, .. } | Built(element) => return self.mapping_of(element),
            Range(bound) | Multirange(bound) if self.ranges => match **bound {
                Int16 | Int32 => "integer_range",
                Int64 => "long_range",
                Float32 | Float64 | Decimal | Money { .. } => "double_range",
                Instant | LocalTimestamp | Date => "date_range",
                _ => return None,
            },
            Point | Geometry { points_only: true } if self.geojson_points => {
                return Some(self.geo("geo_point"));
            }
            Point | Geometry { .. } => return Some(self.geo("geo_shape")),
            Json | Hstore | Composite(_) | Range(_) | Multirange(_) => return None,
        };
        Some(json!({"type": name}))
    }

    /// For text that is matched whole.
    pub fn exact_text(&self) -> Value {
        if self.keyword {
            json!({"type": "keyword"})
        } else {
            json!({"type": "string", "index": "not_analyzed"})
        }
    }

    fn keyword_up_to(&self, chars: u32) -> Value {
        let mut mapping = self.exact_text();
        mapping["ignore_above"] = chars.into();
        mapping
    }

    /// Postgres holds coordinates that are not on the globe. Their rows still get a document.
    fn geo(&self, name: &str) -> Value {
        if self.has_join() {
            json!({"type": name, "ignore_malformed": true})
        } else {
            json!({"type": name})
        }
    }
}

/// What a dynamic template's `match_mapping_type` calls the field's values.
pub(super) fn detected_type(kind: &FieldType) -> &'static str {
    use FieldType::*;
    match kind {
        Boolean => "boolean",
        Int16 | Int32 | Int64 => "long",
        Float32 | Float64 | Decimal | Money { .. } | Vector | SparseVector => "double",
        Text | Keyword => "string",
        Instant | LocalTimestamp | Date => "date",
        Bytes => "binary",
        Array { element, .. } | Built(element) => detected_type(element),
        Json | Hstore | Composite(_) | Range(_) | Multirange(_) | Point | Geometry { .. } => {
            "object"
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::ClusterVersion::{Elasticsearch, OpenSearch};

    #[test]
    fn text_is_searchable_and_sortable_in_every_version() {
        let text = |version| Dialect::of(version).mapping_of(&FieldType::Text).unwrap();
        assert_eq!(
            text(Elasticsearch(5)),
            json!({"type": "text", "fields": {"keyword": {"type": "keyword", "ignore_above": 256}}})
        );
        assert_eq!(
            text(Elasticsearch(2)),
            json!({"type": "string", "fields": {"keyword": {"type": "string", "index": "not_analyzed", "ignore_above": 256}}})
        );
    }

    #[test]
    fn a_type_is_used_only_where_the_cluster_has_it() {
        let range = |bound| FieldType::Range(Box::new(bound));
        let array = FieldType::Array {
            element: Box::new(FieldType::Int64),
            delimiter: b',',
        };
        for (version, kind, expected) in [
            (
                OpenSearch(3),
                range(FieldType::Decimal),
                Some("double_range"),
            ),
            (OpenSearch(3), range(FieldType::Keyword), None),
            (Elasticsearch(5), range(FieldType::Date), Some("date_range")),
            (Elasticsearch(2), range(FieldType::Date), None),
            (OpenSearch(2), FieldType::Point, Some("geo_point")),
            (Elasticsearch(8), FieldType::Point, Some("geo_point")),
            (Elasticsearch(7), FieldType::Point, Some("geo_shape")),
            (OpenSearch(3), array, Some("long")),
            (OpenSearch(3), FieldType::Hstore, None),
        ] {
            let mapping = Dialect::of(version).mapping_of(&kind);
            assert_eq!(
                mapping
                    .as_ref()
                    .and_then(|mapping| mapping["type"].as_str()),
                expected,
                "{version:?} {kind:?}"
            );
        }
    }
}
