//! The `--config` file. Its values become the flags' defaults, so a variable or a flag beats them.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use clap::{Arg, Command};
use toml::{Table, Value};

pub fn with_defaults_from(path: &Path, serve: Command) -> Result<Command> {
    let read = fs::read_to_string(path).context("it can't be read as UTF-8 text");
    read.and_then(|text| with_defaults(&text, serve)).with_context(|| path.display().to_string())
}

fn with_defaults(text: &str, mut serve: Command) -> Result<Command> {
    let table: Table = text.parse().map_err(|error: toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        let line = before.matches('\n').count() + 1;
        anyhow!("line {line} is not TOML ({}): write key = \"value\"", error.message().trim())
    })?;
    for (key, value) in table {
        let id = key.replace('-', "_");
        let flags = || serve.get_arguments().filter(|flag| flag.get_id() != "config");
        let Some(flag) = flags().find(|flag| flag.get_id() == id.as_str()) else {
            let names = flags().filter_map(Arg::get_long);
            let nearest =
                names.min_by_key(|name| strsim::damerau_levenshtein(name, &key.to_lowercase()));
            bail!("{key:?} is not a setting: did you mean {}?", nearest.unwrap_or_default());
        };
        let values = match value {
            Value::Array(items) if flag.get_value_delimiter().is_some() => {
                items.into_iter().map(word).collect()
            }
            single => word(single).map(|word| vec![word]),
        };
        let values = values.with_context(|| format!("{key} takes one text, number or boolean"))?;
        let lone = Arg::new("value")
            .value_parser(flag.get_value_parser().clone())
            .value_delimiter(flag.get_value_delimiter());
        for value in &values {
            let tried = Command::new("").arg(lone.clone()).try_get_matches_from(["", "--", value]);
            if let Err(error) = tried {
                let cause = std::error::Error::source(&error)
                    .map_or(error.kind().to_string(), ToString::to_string);
                bail!("{key} can't be {value:?}: {cause}");
            }
        }
        serve = serve.mut_arg(id, |flag| flag.default_values(values));
    }
    Ok(serve)
}

fn word(value: Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text),
        Value::Integer(_) | Value::Boolean(_) => Some(value.to_string()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use clap::Args;

    use super::*;

    fn load(text: &str) -> Result<Command> {
        with_defaults(text, crate::serve::Args::augment_args(Command::new("serve")))
    }

    #[test]
    fn a_flag_beats_the_file_however_that_was_saved() {
        let text = "\u{feff}node_id = 3\r\nrack = 'a'\r\nread-only = true\r\nseeds = ['a:1', 'b:2, c:3']\r\n";
        let matches = load(text).unwrap().get_matches_from(["serve", "--rack", "b"]);
        assert_eq!(matches.get_one("node_id"), Some(&3));
        assert_eq!(matches.get_one::<String>("rack").unwrap(), "b");
        assert!(matches.get_flag("read_only"));
        assert_eq!(
            Vec::from_iter(matches.get_many::<String>("seeds").unwrap()),
            ["a:1", "b:2", "c:3"]
        );
    }

    #[test]
    fn a_fault_is_named() {
        for (text, expected) in [
            ("data-dri = 'x'", "did you mean data-dir?"),
            ("rack = 'a'\nlisten = 127.0.0.1:1", "line 2 is not TOML"),
            ("listen = 9092", "listen can't be \"9092\": write host:port"),
            ("rack = ['a', 'b']", "rack takes one"),
        ] {
            let message = load(text).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
