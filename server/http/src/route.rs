//! One route: how it is served, and what `openapi.json` says about it.

use axum::handler::Handler;
use axum::http::Method;
use axum::routing::{MethodRouter, on};
#[cfg(test)]
use schemars::{JsonSchema, Schema, SchemaGenerator};

use crate::backend::ReadyBackend;
use crate::permit::Need;

/// Only tests are built with schemars. Other builds accept any type in place of a schema.
#[cfg(not(test))]
pub trait JsonSchema {}
#[cfg(not(test))]
impl<T> JsonSchema for T {}

pub struct Route {
    pub path: &'static str,
    pub need: Need,
    pub is_listing: bool,
    pub handler: MethodRouter<ReadyBackend>,
    pub description: Description,
}

#[derive(Default)]
#[cfg_attr(not(test), expect(dead_code, reason = "only the generator reads it"))]
pub struct Description {
    pub method: Method,
    pub summary: &'static str,
    pub takes_idempotency_key: bool,
    pub query: Option<JsonType>,
    /// The forms that the body may take.
    pub bodies: Vec<JsonType>,
    pub response: Option<JsonType>,
}

/// A Rust type that a route reads or writes, or one variant of it.
#[cfg_attr(not(test), expect(dead_code, reason = "only the generator reads it"))]
pub struct JsonType {
    #[cfg(test)]
    pub schema: fn(&mut SchemaGenerator) -> Schema,
    pub variant: Option<&'static str>,
}

impl JsonType {
    fn of<T: JsonSchema>(variant: Option<&'static str>) -> JsonType {
        JsonType {
            #[cfg(test)]
            schema: SchemaGenerator::subschema_for::<T>,
            variant,
        }
    }
}

impl Route {
    pub fn new<T: 'static>(
        method: Method,
        path: &'static str,
        need: Need,
        handler: impl Handler<T, ReadyBackend>,
    ) -> Route {
        let handler = on(method.clone().try_into().expect("the method is a standard one"), handler);
        let description = Description { method, ..Description::default() };
        Route { path, need, is_listing: false, handler, description }
    }

    pub fn get<T: 'static>(
        path: &'static str,
        need: Need,
        handler: impl Handler<T, ReadyBackend>,
    ) -> Route {
        Route::new(Method::GET, path, need, handler)
    }

    pub fn post<T: 'static>(
        path: &'static str,
        need: Need,
        handler: impl Handler<T, ReadyBackend>,
    ) -> Route {
        Route::new(Method::POST, path, need, handler)
    }

    /// The response grows with what the cluster stores, so the handler runs as long work.
    pub fn listing(mut self) -> Route {
        self.is_listing = true;
        self
    }

    pub fn summary(mut self, summary: &'static str) -> Route {
        self.description.summary = summary;
        self
    }

    pub fn idempotency_key(mut self) -> Route {
        self.description.takes_idempotency_key = true;
        self
    }

    pub fn query<T: JsonSchema>(mut self) -> Route {
        self.description.query = Some(JsonType::of::<T>(None));
        self
    }

    /// Adds a form that the body may take.
    pub fn body<T: JsonSchema>(mut self) -> Route {
        self.description.bodies.push(JsonType::of::<T>(None));
        self
    }

    /// The body has the fields of the enum's variant with this tag, but not the tag itself.
    pub fn body_variant<T: JsonSchema>(mut self, tag: &'static str) -> Route {
        self.description.bodies.push(JsonType::of::<T>(Some(tag)));
        self
    }

    pub fn response<T: JsonSchema>(mut self) -> Route {
        self.description.response = Some(JsonType::of::<T>(None));
        self
    }

    /// The response is the untagged enum's variant with this title.
    pub fn response_variant<T: JsonSchema>(mut self, title: &'static str) -> Route {
        self.description.response = Some(JsonType::of::<T>(Some(title)));
        self
    }
}
