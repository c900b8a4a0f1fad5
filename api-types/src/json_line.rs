//! A record as one line of JSON. All that is written reads back the same, on the command line and
//! over HTTP.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use jiff::Timestamp;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

use crate::Record;

/// A record as its sender writes it.
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(rename = "NewRecord"))]
#[cfg_attr(feature = "schema", schemars(transform = crate::schema::add_attributes_alias))]
#[serde(deny_unknown_fields, expecting = "an object with a \"value\"")]
pub struct LineIn<'a> {
    /// A string stands for its text, and any other JSON for itself.
    #[serde(borrow)]
    key: Option<&'a RawValue>,
    /// In place of `key`, for bytes that are not text.
    #[cfg_attr(feature = "schema", schemars(extend("contentEncoding" = "base64")))]
    key_base64: Option<String>,
    /// A string stands for its text, and any other JSON for itself. Either this field or
    /// `value_base64` is required.
    #[serde(borrow, default, deserialize_with = "even_if_null")]
    #[cfg_attr(feature = "schema", schemars(!default))]
    value: Option<&'a RawValue>,
    /// In place of `value`, for bytes that are not text.
    #[cfg_attr(feature = "schema", schemars(extend("contentEncoding" = "base64")))]
    value_base64: Option<String>,
    /// Kafka's headers, under the name `headers` or `attributes`.
    #[serde(borrow, alias = "attributes")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<HeadersSchema>"))]
    headers: Option<&'a RawValue>,
    /// Milliseconds since 1970, or an RFC 3339 time.
    #[serde(borrow)]
    #[cfg_attr(feature = "schema", schemars(extend("type" = ["integer", "string", "null"])))]
    timestamp: Option<&'a RawValue>,
    partition: Option<i32>,
    /// A record that repeats an id is not written again, for ten minutes or 10,000 of a partition's
    /// ids.
    id: Option<String>,
    /// Ignored, because the server gives a record its offset.
    #[serde(rename = "offset")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<serde_json::Value>"))]
    _offset: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(rename = "NewHeader"))]
#[serde(deny_unknown_fields, expecting = "an object with a \"key\" and a \"value\"")]
pub(crate) struct HeaderIn<'a> {
    key: Option<String>,
    /// In place of `key`, for bytes that are not text.
    #[cfg_attr(feature = "schema", schemars(extend("contentEncoding" = "base64")))]
    key_base64: Option<String>,
    /// A string stands for its text, and any other JSON for itself.
    #[serde(borrow)]
    value: Option<&'a RawValue>,
    /// In place of `value`, for bytes that are not text.
    #[cfg_attr(feature = "schema", schemars(extend("contentEncoding" = "base64")))]
    value_base64: Option<String>,
}

fn even_if_null<'de, D: Deserializer<'de>>(field: D) -> Result<Option<&'de RawValue>, D::Error> {
    Deserialize::deserialize(field).map(Some)
}

/// A record, and what its sender says of it.
pub struct Sent {
    pub partition: Option<i32>,
    /// The sender's id for the record, by which a repeat is recognised.
    pub id: Option<String>,
    pub record: Record,
}

/// Returns the partition that the line asks for, if any, and the record.
pub fn parse(text: &str, now_ms: i64) -> Result<(Option<i32>, Record)> {
    ensure!(!text.contains("}\r{"), "its lines end in a bare CR; save it with LF or CRLF");
    let Sent { partition, id, record } = parse_sent(text, now_ms)?;
    ensure!(id.is_none(), "only HTTP takes an \"id\"");
    Ok((partition, record))
}

pub fn parse_sent(text: &str, now_ms: i64) -> Result<Sent> {
    ensure!(
        !text.starts_with('['),
        "it is an array, and not a JSON object; `jq -c '.[]'` makes lines of one"
    );
    // Serde would take an array for the fields in order.
    ensure!(
        text.trim_start().starts_with('{'),
        "it is not a JSON object such as {{\"value\": \"text\"}}"
    );
    let line: LineIn = from_json(text)?;
    ensure!(
        line.value.is_some() || line.value_base64.is_some(),
        "it has no \"value\"; give null for a record without one"
    );
    ensure!(line.id.as_deref() != Some(""), "its \"id\" is empty; leave that out if it has none");
    let record = Record {
        timestamp_ms: line.timestamp.map_or(Ok(now_ms), timestamp_ms)?,
        key: field_bytes("key", line.key, line.key_base64)?,
        value: field_bytes("value", line.value, line.value_base64)?,
        headers: line.headers.map_or(Ok(Vec::new()), headers).context("in \"headers\"")?,
    };
    Ok(Sent { partition: line.partition, id: line.id, record })
}

/// Leaves out the parser's own line number, which is always 1.
fn from_json<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T> {
    serde_json::from_str(text)
        .map_err(|error| anyhow!(error.to_string().replace("at line 1 ", "at ")))
}

/// A string stands for its text, and any other JSON for itself, exactly as it was written.
fn field_bytes(
    name: &str,
    json: Option<&RawValue>,
    base64: Option<String>,
) -> Result<Option<Bytes>> {
    Ok(match (json.map(RawValue::get).filter(|&json| json != "null"), base64) {
        (None, None) => None,
        (Some(_), Some(_)) => bail!("it has both \"{name}\" and \"{name}_base64\"; give one"),
        (Some(json), None) if json.starts_with('"') => Some(from_json::<String>(json)?.into()),
        (Some(json), None) => Some(json.to_owned().into()),
        (None, Some(base64)) => {
            let bytes = BASE64_STANDARD.decode(base64);
            Some(bytes.with_context(|| format!("\"{name}_base64\" is not base64"))?.into())
        }
    })
}

fn headers(json: &RawValue) -> Result<Vec<(Bytes, Option<Bytes>)>> {
    let headers = if json.get().starts_with('{') {
        let object = from_json::<BTreeMap<String, _>>(json.get())?.into_iter();
        object
            .map(|(key, value)| HeaderIn {
                key: Some(key),
                key_base64: None,
                value,
                value_base64: None,
            })
            .collect()
    } else {
        from_json::<Vec<HeaderIn>>(json.get())?
    };
    (headers.into_iter())
        .map(|header| {
            let key = header.key.map(Bytes::from).or(field_bytes("key", None, header.key_base64)?);
            Ok((
                key.context("one has no \"key\"")?,
                field_bytes("value", header.value, header.value_base64)?,
            ))
        })
        .collect()
}

fn timestamp_ms(json: &RawValue) -> Result<i64> {
    let time = || from_json::<String>(json.get()).ok()?.parse().ok().map(Timestamp::as_millisecond);
    json.get().parse().ok().or_else(time).with_context(|| {
        format!(
            "the timestamp {json} is neither whole milliseconds since 1970 nor a time with a zone, \
             such as \"2026-03-01T09:30:00Z\""
        )
    })
}

/// A record and its place.
#[derive(Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(rename = "Record"))]
pub struct LineOut<'a> {
    partition: i32,
    offset: i64,
    /// Milliseconds since 1970.
    timestamp: i64,
    #[serde(flatten)]
    key_and_value: KeyAndValue<'a>,
    headers: Vec<KeyAndValue<'a>>,
}

/// A key and a value. Each is written under its own name if it is UTF-8 or null, and otherwise
/// under that name with `_base64`.
#[derive(Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(rename = "Header"))]
struct KeyAndValue<'a> {
    /// A record's key may be null, but a header's may not.
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<Option<&'a str>>,
    /// In place of `key`, for bytes that are not text.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "String", extend("contentEncoding" = "base64")))]
    key_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<Option<&'a str>>,
    /// In place of `value`, for bytes that are not text.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "String", extend("contentEncoding" = "base64")))]
    value_base64: Option<String>,
}

/// Values by their keys, or a list in which a key may repeat.
#[cfg(feature = "schema")]
#[derive(schemars::JsonSchema)]
#[schemars(untagged, inline)]
#[expect(dead_code, reason = "only its schema is used")]
enum HeadersSchema {
    Object(serde_json::Map<String, serde_json::Value>),
    List(Vec<HeaderIn<'static>>),
}

impl<'a> KeyAndValue<'a> {
    fn new(key: Option<&'a [u8]>, value: Option<&'a [u8]>) -> KeyAndValue<'a> {
        let text_or_base64 = |bytes: Option<&'a [u8]>| match bytes.map(str::from_utf8).transpose() {
            Ok(text) => (Some(text), None),
            Err(_) => (None, bytes.map(|bytes| BASE64_STANDARD.encode(bytes))),
        };
        let (key, key_base64) = text_or_base64(key);
        let (value, value_base64) = text_or_base64(value);
        KeyAndValue { key, key_base64, value, value_base64 }
    }
}

pub fn write(out: &mut Vec<u8>, partition: i32, offset: i64, record: &Record) -> Result<()> {
    Ok(serde_json::to_writer(out, &shown(partition, offset, record))?)
}

pub fn shown(partition: i32, offset: i64, record: &Record) -> LineOut<'_> {
    let headers =
        record.headers.iter().map(|(key, value)| KeyAndValue::new(Some(key), value.as_deref()));
    LineOut {
        partition,
        offset,
        timestamp: record.timestamp_ms,
        key_and_value: KeyAndValue::new(record.key.as_deref(), record.value.as_deref()),
        headers: headers.collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_written_reads_back_the_same() {
        let binary = Some(Bytes::from_static(b"\xff\0"));
        let headers = vec![
            (Bytes::from_static(b"\xfe"), binary.clone()),
            ("a".into(), None),
            ("a".into(), Some("é".into())),
        ];
        for (key, value) in
            [(None, binary.clone()), (binary, None), (Some("".into()), Some("null".into()))]
        {
            let record = Record { timestamp_ms: 5, key, value, headers: headers.clone() };
            let mut line = Vec::new();
            write(&mut line, 2, 9, &record).unwrap();
            assert_eq!(parse(str::from_utf8(&line).unwrap(), 0).unwrap(), (Some(2), record));
        }
    }

    #[test]
    fn json_values_keep_their_spelling() {
        let line = r#"{"key": 7, "value": {"b": 1.10, "a": 123456789012345678901234567890},
            "headers": {"h": "x"}, "timestamp": "1970-01-01T01:00:01+01:00"}"#;
        let record = Record {
            timestamp_ms: 1000,
            key: Some("7".into()),
            value: Some(r#"{"b": 1.10, "a": 123456789012345678901234567890}"#.into()),
            headers: vec![("h".into(), Some("x".into()))],
        };
        assert_eq!(parse(line, 0).unwrap(), (None, record));
    }

    #[test]
    fn a_doubtful_line_is_refused_with_its_cause() {
        for (line, cause) in [
            ("[1]", "not a JSON object"),
            ("{\"value\": 1}\r{\"value\": 2}", "bare CR"),
            (r#"{"key": "k"}"#, "no \"value\""),
            (r#"{"valeu": 1}"#, "unknown field `valeu`"),
            (r#"{"value": 1, "value_base64": "AA=="}"#, "both"),
            (r#"{"value_base64": "!"}"#, "not base64"),
            (r#"{"value": 1, "timestamp": "2026-03-01 09:30"}"#, "with a zone"),
            (r#"{"value": 1, "timestamp": 1.5}"#, "whole milliseconds"),
        ] {
            let error = parse(line, 0).unwrap_err().to_string();
            assert!(error.contains(cause), "{line}: {error}");
        }
    }
}
