//! Counts of the members that name each protocol or pattern.

use std::collections::BTreeMap;

/// How many members have each name.
#[derive(Debug, Default)]
pub(crate) struct NameCounts(BTreeMap<String, usize>);

impl NameCounts {
    pub fn add<'a>(&mut self, names: impl IntoIterator<Item = &'a str>) {
        names.into_iter().for_each(|name| *self.0.entry(name.to_owned()).or_default() += 1);
    }

    pub fn subtract<'a>(&mut self, names: impl IntoIterator<Item = &'a str>) {
        for name in names {
            match self.0.get_mut(name) {
                Some(count) if *count > 1 => *count -= 1,
                _ => drop(self.0.remove(name)),
            }
        }
    }

    pub fn count(&self, name: &str) -> usize {
        self.0.get(name).copied().unwrap_or(0)
    }

    pub fn distinct(&self) -> usize {
        self.0.len()
    }
}
