//! A scenario's figures, their targets, and the Markdown that shows them.

use std::fmt;

use crate::servers::Product;

const KAFKA: &str = "Kafka";

#[derive(Clone, Copy, Debug)]
pub enum Target {
    None,
    Under(f64),
    AtMost(f64),
    /// Zero in every round, and not only in the median one.
    Never,
    RatioAtLeast(f64),
    RatioAtMost(f64),
}

pub struct Row {
    measure: String,
    target: Target,
    esker: Samples,
    /// The baseline that Esker is compared with, and its name.
    reference: Samples,
    reference_name: &'static str,
}

/// How many times better than Kafka a row is, and should be.
#[derive(Debug, PartialEq)]
pub struct Lead {
    pub measure: String,
    pub times: f64,
    pub target: f64,
}

#[derive(Default)]
struct Samples(Vec<f64>);

pub struct Table {
    judged: bool,
    notes: Vec<String>,
    rows: Vec<Row>,
}

impl Table {
    pub fn new(judged: bool) -> Table {
        Table { judged, notes: Vec::new(), rows: Vec::new() }
    }

    /// Adds a note on how the figures were measured. Duplicate notes are ignored.
    pub fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    /// The row of that name, which is added if it is new.
    pub fn row(&mut self, measure: &str, target: Target) -> &mut Row {
        let found = self.rows.iter().position(|row| row.measure == measure);
        let index = found.unwrap_or_else(|| {
            let (measure, (esker, reference)) = (measure.to_owned(), Default::default());
            self.rows.push(Row { measure, target, esker, reference, reference_name: "" });
            self.rows.len() - 1
        });
        &mut self.rows[index]
    }

    pub fn leads(&self) -> impl Iterator<Item = Lead> {
        self.rows.iter().filter(|row| row.reference_name == KAFKA).filter_map(|row| {
            let (times, target) = match row.target {
                Target::RatioAtLeast(limit) => (row.ratio()?, limit),
                Target::RatioAtMost(limit) => (row.ratio()?.recip(), limit.recip()),
                _ => return None,
            };
            Some(Lead { measure: row.measure.clone(), times, target })
        })
    }
}

impl Row {
    pub fn esker(&mut self, value: f64) -> &mut Row {
        self.esker.0.push(value);
        self
    }

    pub fn against(&mut self, name: &'static str, value: f64) {
        self.reference_name = name;
        self.reference.0.push(value);
    }

    pub fn record(&mut self, product: Product, value: f64) {
        self.side(usize::from(product == Product::Kafka), KAFKA, value);
    }

    /// Side 0 is the Esker configuration under test, and the other side is the baseline `name`.
    pub fn side(&mut self, side: usize, name: &'static str, value: f64) {
        match side {
            0 => _ = self.esker(value),
            _ => self.against(name, value),
        }
    }

    fn ratio(&self) -> Option<f64> {
        Some(self.esker.median()? / self.reference.median()?).filter(|ratio| ratio.is_finite())
    }

    fn is_met(&self) -> Option<bool> {
        Some(match self.target {
            Target::None => return None,
            Target::Under(limit) => self.esker.median()? < limit,
            Target::AtMost(limit) => self.esker.median()? <= limit,
            Target::Never => *self.esker.sorted().last()? == 0.0,
            Target::RatioAtLeast(limit) => self.ratio()? >= limit,
            Target::RatioAtMost(limit) => self.ratio()? <= limit,
        })
    }
}

impl Samples {
    fn sorted(&self) -> Vec<f64> {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted
    }

    fn median(&self) -> Option<f64> {
        let (sorted, last) = (self.sorted(), self.0.len().checked_sub(1)?);
        Some(sorted[last / 2].midpoint(sorted[last.div_ceil(2)]))
    }
}

/// Three digits, or all that come before the point.
fn figure(value: f64) -> String {
    let decimals = if value.fract() == 0.0 { 0.0 } else { 2.0 - value.abs().log10().floor() };
    format!("{value:.*}", decimals.clamp(0.0, 3.0) as usize)
}

impl fmt::Display for Samples {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.median().map(figure).unwrap_or_default())?;
        match self.sorted()[..] {
            [least, .., most] => write!(out, " ({}–{})", figure(least), figure(most)),
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Target::None => Ok(()),
            Target::Under(limit) => write!(out, "under {limit}"),
            Target::AtMost(limit) => write!(out, "at most {limit}"),
            Target::Never => write!(out, "none"),
            Target::RatioAtLeast(limit) => write!(out, "at least {limit}×"),
            Target::RatioAtMost(limit) => write!(out, "at most {limit}×"),
        }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "| Measure | Esker | Against | Ratio | Target | Verdict |")?;
        writeln!(out, "|---|---|---|---|---|---|")?;
        for row in &self.rows {
            let Row { measure, target, esker, reference, reference_name: name } = row;
            let against =
                if name.is_empty() { String::new() } else { format!("{name}: {reference}") };
            let ratio = row.ratio().map(|ratio| figure(ratio) + "×").unwrap_or_default();
            let met = row.is_met().filter(|_| self.judged);
            let verdict = met.map_or("", |met| if met { "met" } else { "**missed**" });
            writeln!(out, "| {measure} | {esker} | {against} | {ratio} | {target} | {verdict} |")?;
        }
        writeln!(out)?;
        self.notes.iter().try_for_each(|note| writeln!(out, "- {note}"))
    }
}

#[test]
fn a_row_is_judged_by_its_medians_and_only_if_it_has_them() {
    let mut table = Table::new(true);
    for (esker, kafka) in [(30.0, 10.0), (1.5, 30.0), (10.0, 20.0)] {
        table.row("Speed", Target::RatioAtLeast(1.0)).esker(esker).against("Kafka", kafka);
        table.row("Alone", Target::RatioAtLeast(1.0)).esker(esker);
    }
    table.row("Time", Target::Under(3.0)).esker(1.0).esker(4.0);
    table.row("Failures", Target::Never).esker(0.0).esker(0.0).esker(1.0);
    let text = table.to_string();
    let expected = [
        "| Speed | 10 (1.50–30) | Kafka: 20 (10–30) | 0.500× | at least 1× | **missed** |",
        "| Alone | 10 (1.50–30) |  |  | at least 1× |  |",
        "| Time | 2.50 (1–4) |  |  | under 3 | met |",
        "| Failures | 0 (0–1) |  |  | none | **missed** |",
    ];
    assert_eq!(text.trim_end().lines().skip(2).collect::<Vec<_>>(), expected);

    table.row("Cost", Target::RatioAtMost(0.5)).esker(1.0).against("Kafka", 4.0);
    let leads: Vec<_> = table.leads().map(|lead| (lead.times, lead.target)).collect();
    assert_eq!(leads, [(0.5, 1.0), (4.0, 2.0)]);
}
