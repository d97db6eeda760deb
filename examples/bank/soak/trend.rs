//! Tells growth from noise in a series of samples.

/// The median of the middle third of `samples` and that of the last third. The first third is
/// left out, since pools and caches are still filling.
pub fn medians(samples: &[i64]) -> (i64, i64) {
    let third = samples.len() / 3;
    let median = |part: &[i64]| {
        let mut part = part.to_vec();
        part.sort_unstable();
        part.get(part.len() / 2).copied().unwrap_or_default()
    };
    (
        median(&samples[third..2 * third]),
        median(&samples[2 * third..]),
    )
}

/// Whether the later median is above the earlier by more than 5% plus `slack`.
pub fn has_grown(samples: &[i64], slack: i64) -> bool {
    let (earlier, later) = medians(samples);
    later > earlier + earlier.abs() / 20 + slack
}
