//! The JSON Schema of a report, derived from its types.

use schemars::{JsonSchema, Schema, generate::SchemaSettings, transform::RecursiveTransform};
use serde_json::Value;

use super::Report;

impl<T: JsonSchema> Report<T> {
    /// The JSON Schema (draft 2020-12) of this report's JSON. It refers to no other document.
    pub fn json_schema() -> Value {
        let settings = SchemaSettings::draft2020_12()
            .for_serialize()
            .with(|settings| settings.inline_subschemas = true)
            .with_transform(RecursiveTransform(drop_traces_of_rust));
        settings.into_generator().into_root_schema_for::<Self>().to_value()
    }
}

fn drop_traces_of_rust(schema: &mut Schema) {
    // Formats such as `uint32` are not standard, and strict validators refuse them.
    schema.remove("format");
    // Descriptions come from doc comments, with their line breaks.
    if let Some(Value::String(description)) = schema.get_mut("description") {
        *description = description.replace('\n', " ");
    }
}
