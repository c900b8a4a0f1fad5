//! Applying a request's alterations to the settings that were given.

use std::collections::{BTreeMap, BTreeSet};

use esker_types::NodeOption;

use super::parse::items;
use super::table::REMOTE_STORAGE;
use super::{Alteration, ConfigType, Defaults, Operation, Setting, TopicSettings};
use crate::error::invalid_setting;
use crate::{CatalogError, CatalogErrorKind};

/// Kafka's limit, which keeps a value within what every version of DescribeConfigs can carry.
const VALUE_BYTES_MAX: usize = i16::MAX as usize;

/// Returns `given` after all of `alterations`, or the first error. `find` looks a name up.
pub(super) fn alter(
    given: &BTreeMap<String, String>,
    alterations: &[Alteration],
    find: fn(&str) -> Result<&'static Setting, CatalogError>,
    defaults: Defaults,
) -> Result<BTreeMap<String, String>, CatalogError> {
    let mut altered = given.clone();
    let mut seen = BTreeSet::new();
    for Alteration { name, operation, value } in alterations {
        if !seen.insert(name) {
            return Err(
                CatalogErrorKind::InvalidRequest.because(format!("{name:.100} is given twice."))
            );
        }
        // Kafka accepts this for any name. MirrorMaker relies on that: it deletes every setting
        // that has its default at the source, whichever version the source runs.
        if *operation == Operation::Delete {
            altered.remove(name);
            continue;
        }
        let setting = find(name)?;
        let current = altered.get(name).map_or(defaults.of(setting), String::as_str);
        let value = match (operation, value) {
            (Operation::Delete, _) => continue,
            (_, None) => {
                return Err(invalid_setting(format!("{name} needs a value, not null.")));
            }
            (Operation::Set, Some(value)) => value.clone(),
            _ if setting.config_type != ConfigType::List => {
                return Err(invalid_setting(format!(
                    "Can't append to or subtract from {name}, because it is not a list."
                )));
            }
            (Operation::Append, Some(value)) => format!("{current},{value}"),
            (Operation::Subtract, Some(value)) => {
                let kept = items(current).filter(|item| items(value).all(|it| it != *item));
                kept.collect::<Vec<_>>().join(",")
            }
        };
        let value = setting.read(&value, &mut TopicSettings::default()).map_err(|rule| {
            invalid_setting(format!("Invalid value {value:.100} for configuration {name}: {rule}."))
        })?;
        if value.len() > VALUE_BYTES_MAX {
            return Err(invalid_setting(format!(
                "{name} may have at most {VALUE_BYTES_MAX} bytes."
            )));
        }
        if setting.name == REMOTE_STORAGE && value == "true" && !defaults.has_store {
            return Err(invalid_setting(format!(
                "{name}=true needs an object store, and this cluster has none: \
                     start it with {}.",
                NodeOption::ObjectStore
            )));
        }
        altered.insert(name.clone(), value);
    }
    Ok(altered)
}
