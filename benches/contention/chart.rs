//! Draws the ratios to the driver as an SVG.

use std::{
    collections::BTreeSet,
    fmt::{self, Write},
};

use crate::{strategy::Strategy, table::Row};

const BAR: f64 = 11.0;
const GAP: f64 = 10.0;
const TOP: f64 = 62.0;
const PIXELS_PER_DOUBLING: f64 = 28.0;

struct Panel {
    title: &'static str,
    /// Where a ratio of 1 is.
    axis: f64,
    ratio: fn(&Row) -> f64,
}

const PANELS: [Panel; 2] = [
    Panel {
        title: "commits per second × driver (right is better)",
        axis: 230.0,
        ratio: |row| row.commits_to_driver,
    },
    Panel {
        title: "p99 latency × driver (left is better)",
        axis: 760.0,
        ratio: |row| row.p99_to_driver,
    },
];

/// The start of an SVG, with a legend.
pub fn start(
    height: f64,
    strategies: impl Iterator<Item = Strategy>,
) -> Result<String, fmt::Error> {
    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="840" height="{height}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>
"#
    );
    for (x, strategy) in (16..).step_by(100).zip(BTreeSet::from_iter(strategies)) {
        let (label, colour, label_x) = (strategy.label(), strategy.colour(), x + 17);
        writeln!(
            svg,
            r#"<rect x="{x}" y="10" width="12" height="12" fill="{colour}"/><text x="{label_x}" y="20">{label}</text>"#
        )?;
    }
    Ok(svg)
}

pub fn draw(rows: &[Row]) -> Result<String, fmt::Error> {
    let is_drawn =
        |row: &&Row| row.strategy != Strategy::Driver && row.commits_to_driver.is_normal();
    let rows = Vec::from_iter(rows.iter().filter(is_drawn));
    let workloads = Vec::from_iter(rows.chunk_by(|a, b| a.workload == b.workload));
    let bottom = TOP + BAR * rows.len() as f64 + GAP * workloads.len() as f64;
    let mut svg = start(bottom + 28.0, rows.iter().map(|row| row.strategy))?;
    writeln!(
        svg,
        r#"<text x="16" y="{}">Bars start at the driver's figure, on a log scale.</text>"#,
        bottom + 18.0
    )?;
    for Panel { title, axis, .. } in PANELS {
        writeln!(
            svg,
            r#"<text x="{}" y="48" font-weight="bold">{title}</text>"#,
            axis - 190.0
        )?;
        writeln!(
            svg,
            r#"<path d="M{axis} {}V{bottom}" stroke="black"/>"#,
            TOP - 6.0
        )?;
    }
    let mut top = TOP;
    for rows in workloads {
        let (y, name) = (top + 20.0, &rows[0].workload);
        writeln!(svg, r#"<text x="16" y="{y}">{name}</text>"#)?;
        for row in rows {
            for panel in &PANELS {
                bar(&mut svg, panel, row, top)?;
            }
            top += BAR;
        }
        top += GAP;
    }
    Ok(svg + "</svg>\n")
}

fn bar(svg: &mut String, panel: &Panel, row: &Row, y: f64) -> fmt::Result {
    let (ratio, colour) = ((panel.ratio)(row), row.strategy.colour());
    let length = ratio.log2() * PIXELS_PER_DOUBLING;
    let (left, width, height) = (panel.axis + length.min(0.0), length.abs(), BAR - 1.0);
    let (label_x, baseline) = (panel.axis + length.max(0.0) + 4.0, y + 9.0);
    let digits = if ratio < 0.1 { 3 } else { 2 };
    writeln!(
        svg,
        r#"<rect x="{left:.1}" y="{y}" width="{width:.1}" height="{height}" fill="{colour}"/><text x="{label_x:.1}" y="{baseline}" font-size="10">{ratio:.digits$}</text>"#
    )
}
