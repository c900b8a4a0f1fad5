//! What is generated from the flags and the settings: completions, man pages and the reference.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;
use esker_metadata::settings::{
    CLUSTER_SETTINGS, GroupOverrides, INERT_SETTINGS, QUEUE_SETTINGS, SETTINGS, Setting,
};

use crate::output;

pub fn completions(mut esker: Command, shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut esker, "esker", &mut script);
    output::write(&script)
}

pub fn man(esker: Command, directory: Option<&Path>) -> Result<()> {
    let Some(directory) = directory else {
        let mut page = Vec::new();
        clap_mangen::Man::new(esker).render(&mut page)?;
        return output::write(&page);
    };
    let written = std::fs::create_dir_all(directory)
        .and_then(|()| clap_mangen::generate_to(esker, directory));
    written.with_context(|| format!("cannot write to {}", directory.display()))
}

fn code(text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("`{text}`") }
}

/// As Markdown.
pub fn reference(esker: &Command) -> Result<()> {
    let flags =
        esker.find_subcommand("serve").into_iter().flat_map(Command::get_arguments).map(|flag| {
            let value = flag
                .get_value_names()
                .filter(|_| flag.get_action().takes_values())
                .map(|names| format!(" {}", names[0]));
            let help = flag.get_help().map(ToString::to_string).unwrap_or_default();
            let (help, said) = help.split_once(" [default: ").unwrap_or((&help, ""));
            let default = flag.get_default_values().first().map(|it| code(&it.to_string_lossy()));
            let name =
                format!("--{}{}", flag.get_long().unwrap_or_default(), value.unwrap_or_default());
            [code(&name), default.unwrap_or(said.trim_end_matches(']').to_owned()), help.to_owned()]
        });
    let row = |name, default: &str, doc: &str| [code(name), code(default), doc.to_owned()];
    let setting_row =
        |it: &Setting| row(it.name, it.default(true), &format!("{} {}", it.doc, it.values()));
    let topic_defaults = SETTINGS.iter().chain(INERT_SETTINGS).filter_map(|it| {
        Some(row(it.broker_name()?, it.default(true), &format!("The default of `{}`.", it.name)))
    });
    let tables: [(_, Vec<_>); 7] = [
        ("Flags of `esker serve`", flags.collect()),
        ("Cluster settings", CLUSTER_SETTINGS.iter().map(setting_row).collect()),
        ("Cluster settings that topics inherit", topic_defaults.collect()),
        ("Topic settings", SETTINGS.iter().map(setting_row).collect()),
        ("Topic settings that have no effect", INERT_SETTINGS.iter().map(setting_row).collect()),
        (
            "Group settings",
            GroupOverrides::default()
                .describe()
                .map(|(it, _)| row(it.name, &it.default.to_string(), it.doc))
                .into(),
        ),
        (
            "Queue settings",
            QUEUE_SETTINGS.iter().map(|it| row(it.name, it.default, it.doc)).collect(),
        ),
    ];
    let mut page = String::new();
    for (title, rows) in tables {
        writeln!(page, "\n## {title}\n\n| Name | Default | Meaning |\n|---|---|---|")?;
        rows.iter().try_for_each(|row| {
            writeln!(page, "| {} |", row.each_ref().map(|it| it.replace('|', "\\|")).join(" | "))
        })?;
    }
    output::write(page.as_bytes())
}
