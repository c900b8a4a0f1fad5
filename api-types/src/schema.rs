//! The parts of JSON schemas that can't be derived, because a field's Rust type allows more than
//! its JSON does.

use schemars::{Schema, SchemaGenerator, json_schema};

/// Schemars ignores serde's `alias`.
pub fn add_attributes_alias(record: &mut Schema) {
    let properties = record.get_mut("properties").expect("a record has fields");
    properties["attributes"] = properties["headers"].clone();
}

pub fn totals(generator: &mut SchemaGenerator) -> Schema {
    let count = generator.subschema_for::<i64>();
    json_schema!({
        "type": "object",
        "properties": {
            "accepted": count,
            "dead_lettered": count,
            "dropped": count,
            "skipped": count,
        },
        "additionalProperties": count,
    })
}
