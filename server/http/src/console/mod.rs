//! The web console's files. They hold no data, so they need no login.

use axum::extract::Path;
use axum::http::StatusCode;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS,
};
use axum::response::{IntoResponse, Response};

use crate::error::HttpError;

/// Nothing is loaded from elsewhere, no inline script runs, and no string can become markup.
const POLICY: &str = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

macro_rules! files {
    ($($kind:literal: $($name:literal)*;)*) => { [$($(($name, $kind, include_str!($name)),)*)*] };
}

pub async fn file(name: Option<Path<String>>) -> Result<Response, HttpError> {
    let files = files! {
        "text/html; charset=utf-8": "index.html";
        "text/css": "style.css";
        "image/svg+xml": "icon.svg";
        "text/javascript": "main.js" "api.js" "dom.js" "units.js" "charts.js" "cluster.js" "topics.js" "retention.js"
            "records.js" "readers.js";
    };
    let name = name.as_ref().map_or("index.html", |Path(name)| name);
    let (_, kind, text) = files.into_iter().find(|it| it.0 == name).ok_or_else(|| {
        HttpError::new(StatusCode::NOT_FOUND, "not_found", "The console is at /.")
    })?;
    let headers = [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CACHE_CONTROL, "no-cache"),
    ];
    Ok((headers, text).into_response())
}
