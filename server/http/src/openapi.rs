//! Generates `openapi.json` from the route table, and from the types that the routes name.
//!
//! The file is checked in, so that a release is built without schemars.

use esker_metadata::settings::LEASE_MS;
use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use crate::error::HttpError;
use crate::permit::Need;
use crate::queues::KEY_BYTES_MAX;
use crate::route::{JsonType, Route};
use crate::routes::{OPEN_API, routes};

/// The field of a queue command that the handler fills in from the path.
const COMMAND_TAG: &str = "order";

/// Collects what the operations refer to. Requests and responses have a generator each, because a
/// field that is optional in a request is always present in a response.
struct Components {
    requests: SchemaGenerator,
    responses: SchemaGenerator,
    parameters: Map<String, Value>,
}

fn document() -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|it| it.definitions_path = "/components/schemas".into());
    let mut components = Components {
        requests: settings.clone().for_deserialize().into_generator(),
        responses: settings.for_serialize().into_generator(),
        parameters: Map::new(),
    };
    let mut paths = json!({});
    for route in routes() {
        let method = route.description.method.as_str().to_lowercase();
        paths[route.path][method] = components.operation(&route);
    }
    let mut document = json!({
        "openapi": "3.1.0",
        "info": {
            "title": "Esker",
            "version": "1",
            "description": "Any node serves every route. `x-permission` is the right that a route \
                needs on what its path names.",
        },
        "security": [{}, {"password": []}, {"token": []}],
        "paths": paths,
        "components": components.finish(),
    });
    unwrap_descriptions(&mut document);
    document
}

impl Components {
    fn operation(&mut self, route: &Route) -> Value {
        let description = &route.description;
        assert!(!description.summary.is_empty(), "{} has no summary", route.path);
        let permission = match route.need {
            Need::Nothing => "nothing".to_owned(),
            Need::Login => "login".to_owned(),
            Need::Right(operation, kind) => format!("{operation}-{kind}"),
        };
        let mut operation = json!({
            "summary": description.summary,
            "x-permission": permission,
            "responses": {
                "200": {"description": "Done"},
                "default": reference("responses", "Error"),
            },
        });
        let parameters = self.parameters(route);
        if !parameters.is_empty() {
            operation["parameters"] = parameters.into();
        }
        if let Some(body) = self.body(&description.bodies) {
            operation["requestBody"] = body;
        }
        if let Some(response) = &description.response {
            operation["responses"]["200"]["content"] = content(self.response(response));
        }
        operation
    }

    fn parameters(&mut self, route: &Route) -> Vec<Value> {
        let mut parameters = Vec::new();
        for name in route.path.split('/').filter_map(|it| it.strip_prefix('{')?.strip_suffix('}')) {
            let kind = if name == "partition" { "integer" } else { "string" };
            let parameter =
                json!({"name": name, "in": "path", "required": true, "schema": {"type": kind}});
            self.parameters.insert(name.to_owned(), parameter);
            parameters.push(reference("parameters", name));
        }
        if route.description.takes_idempotency_key {
            parameters.push(reference("parameters", "key"));
        }
        if let Some(query) = &route.description.query {
            let query = inline(&mut self.requests, query);
            for (name, mut schema) in query["properties"].as_object().unwrap().clone() {
                // An `Option` allows null, which a query can't express.
                if schema["type"][1] == "null" {
                    schema["type"] = schema["type"][0].take();
                }
                let required =
                    query["required"].as_array().is_some_and(|it| it.contains(&json!(name)));
                parameters.push(
                    json!({"name": name, "in": "query", "required": required, "schema": schema}),
                );
            }
        }
        parameters
    }

    fn body(&mut self, forms: &[JsonType]) -> Option<Value> {
        let schema = match forms {
            [] => return None,
            [command @ JsonType { variant: Some(tag), .. }] => return self.command(command, tag),
            [form] => (form.schema)(&mut self.requests).to_value(),
            _ => {
                let schemas = forms.iter().map(|it| (it.schema)(&mut self.requests));
                json!({"anyOf": Vec::from_iter(schemas)})
            }
        };
        Some(json!({"required": true, "content": content(schema)}))
    }

    /// A command without fields has no body, and one without required fields needs none.
    fn command(&mut self, commands: &JsonType, tag: &str) -> Option<Value> {
        let commands = inline(&mut self.requests, commands);
        let mut schema =
            variant(&commands["oneOf"], |it| it["properties"][COMMAND_TAG]["const"] == tag);
        schema["properties"].as_object_mut().unwrap().remove(COMMAND_TAG);
        schema["required"].as_array_mut().unwrap().retain(|it| it != COMMAND_TAG);
        let has_fields = schema["properties"] != json!({});
        let required = schema["required"] != json!([]);
        has_fields.then(|| json!({"required": required, "content": content(schema)}))
    }

    fn response(&mut self, response: &JsonType) -> Value {
        let Some(title) = response.variant else {
            return (response.schema)(&mut self.responses).to_value();
        };
        let responses = inline(&mut self.responses, response);
        let schema = variant(&responses["anyOf"], |it| it["title"] == title);
        self.responses.definitions_mut().insert(title.to_owned(), schema);
        reference("schemas", title)
    }

    fn finish(mut self) -> Value {
        let error = self.responses.subschema_for::<HttpError>().to_value();
        let mut schemas = self.responses.take_definitions(false);
        for (name, schema) in self.requests.take_definitions(false) {
            assert!(!schemas.contains_key(&name), "a request and a response are both named {name}");
            schemas.insert(name, schema);
        }
        let key = json!({
            "name": "Idempotency-Key",
            "in": "header",
            "description": "A repeat with the same key and the same fields acts once, and gets the \
                first answer",
            "schema": {"type": "string", "minLength": 1, "maxLength": KEY_BYTES_MAX},
        });
        self.parameters.insert("key".to_owned(), key);
        json!({
            "securitySchemes": {
                "password": {"type": "http", "scheme": "basic"},
                "token": {"type": "http", "scheme": "bearer"},
            },
            "parameters": self.parameters,
            "responses": {"Error": {
                "description": "After 429 or 503, the request may be sent again",
                "content": content(error),
            }},
            "schemas": schemas,
        })
    }
}

/// Returns a type's schema itself, and leaves it out of the components.
fn inline(generator: &mut SchemaGenerator, json_type: &JsonType) -> Value {
    let reference = (json_type.schema)(generator).to_value();
    let (_, name) = reference["$ref"].as_str().unwrap().rsplit_once('/').unwrap();
    generator.definitions_mut().remove(name).unwrap()
}

fn variant(variants: &Value, is_wanted: impl Fn(&Value) -> bool) -> Value {
    let wanted = variants.as_array().unwrap().iter().find(|it| is_wanted(it));
    wanted.expect("a route names a variant that its enum does not have").clone()
}

fn reference(section: &str, name: &str) -> Value {
    json!({"$ref": format!("#/components/{section}/{name}")})
}

fn content(schema: Value) -> Value {
    json!({"application/json": {"schema": schema}})
}

/// Removes the line breaks of doc comments.
fn unwrap_descriptions(value: &mut Value) {
    if let Some(Value::String(description)) = value.get_mut("description") {
        *description = description.replace('\n', " ");
    }
    match value {
        Value::Array(items) => items.iter_mut().for_each(unwrap_descriptions),
        Value::Object(fields) => fields.values_mut().for_each(unwrap_descriptions),
        _ => {}
    }
}

/// With `ESKER_REWRITE=1`, this writes the file.
#[test]
fn the_description_is_what_the_code_says() {
    let generated = format!("{:#}\n", document());
    if std::env::var_os("ESKER_REWRITE").is_some() {
        std::fs::write(concat!(env!("CARGO_MANIFEST_DIR"), "/src/openapi.json"), generated)
            .unwrap();
    } else {
        assert!(
            OPEN_API == generated,
            "openapi.json is out of date: run this test with ESKER_REWRITE=1"
        );
    }
}

/// esker-api-types repeats these limits, because it does not depend on esker-metadata.
#[test]
fn the_described_limits_of_a_lease_are_the_real_ones() {
    let document = document();
    for path in ["/v1/queues/{queue}/pull", "/v1/queues/{queue}/extend"] {
        let body = &document["paths"][path]["post"]["requestBody"]["content"]["application/json"];
        let lease_ms = &body["schema"]["properties"]["lease_ms"];
        assert_eq!(lease_ms["minimum"], *LEASE_MS.start());
        assert_eq!(lease_ms["maximum"], *LEASE_MS.end());
    }
}
