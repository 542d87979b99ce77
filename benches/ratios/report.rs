//! One line for each figure, beside its target.

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    None,
}

pub fn ratio(what: &str, walroute: f64, baseline: f64, unit: &str, target: Target) {
    let digits = if baseline < 100.0 { 2 } else { 0 };
    line(
        what,
        walroute / baseline,
        "x",
        target,
        &format!("{walroute:.digits$} against {baseline:.digits$} {unit}"),
    );
}

/// Of the walroute processes since the last call, if there were any.
pub fn peak_memory(what: &str, detail: &str) {
    peak_memory_within(64.0, what, detail);
}

pub fn peak_memory_within(most: f64, what: &str, detail: &str) {
    let megabytes = crate::process::take_peak_memory();
    if megabytes > 0.0 {
        line(what, megabytes, "MB", Target::AtMost(most), detail);
    }
}

pub fn line(what: &str, figure: f64, unit: &str, target: Target, detail: &str) {
    let verdict = |is_met| if is_met { "met" } else { "MISSED" };
    let target = match target {
        Target::AtLeast(least) => format!(">= {least} {}", verdict(figure >= least)),
        Target::AtMost(most) => format!("<= {most} {}", verdict(figure <= most)),
        Target::None => String::new(),
    };
    println!("  {what:<50} {figure:>7.2} {unit:<2}  {target:<15} {detail}");
}

pub fn percentile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * share).round() as usize]
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    percentile(values, 0.5)
}
