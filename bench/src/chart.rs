//! The README's chart: how many times better than Kafka each row is, as SVG.

use std::fmt;

use crate::table::Lead;

const WIDTH: f64 = 760.0;
const ROW_HEIGHT: f64 = 22.0;
const TOP: f64 = 52.0;
/// Where a ratio of 1 lies, and how far each doubling reaches.
const EVEN_X: f64 = 440.0;
const DOUBLING_WIDTH: f64 = 36.0;

/// Each lead comes after the number of nodes that it was measured on.
pub struct Chart(pub Vec<(usize, Lead)>);

fn x_of(times: f64) -> f64 {
    (EVEN_X + times.clamp(0.5, 160.0).log2() * DOUBLING_WIDTH).round()
}

impl fmt::Display for Chart {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let height = TOP + ROW_HEIGHT * self.0.len() as f64 + 8.0;
        writeln!(
            out,
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<text x="12" y="22" font-size="15" font-weight="bold">Times better than Apache Kafka, at equal durability</text>
<text x="12" y="40" fill="dimgray">Medians, on a logarithmic scale. A tick marks the target, and an orange bar misses it.</text>"#
        )?;
        for (row, (nodes, Lead { measure, times, target })) in self.0.iter().enumerate() {
            let (y, end, tick) = (TOP + ROW_HEIGHT * row as f64, x_of(*times), x_of(*target));
            let (left, width) = (end.min(EVEN_X), (end - EVEN_X).abs());
            let colour = if times >= target { "steelblue" } else { "darkorange" };
            let (line, after) = (y + 13.0, end.max(tick) + 6.0);
            let nodes = if *nodes > 1 { format!("{nodes} nodes: ") } else { String::new() };
            writeln!(
                out,
                r#"<text x="12" y="{line}">{nodes}{}</text>
<rect x="{left}" y="{y}" width="{width}" height="16" fill="{colour}"/>
<path d="M{tick} {y}v16" stroke="black"/><text x="{after}" y="{line}">{times:.1}×</text>"#,
                measure.replace('`', "")
            )?;
        }
        writeln!(out, r#"<path d="M{EVEN_X} {TOP}V{}" stroke="gray"/></svg>"#, height - 8.0)
    }
}
