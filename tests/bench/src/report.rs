// SPDX-License-Identifier: GPL-2.0

//! Figures, their summaries over several rounds, and how those are printed.

use serde_json::{Value, json};
use std::fmt;

pub const INSTRUCTIONS: &str = "instr";
pub const KIB: &str = "KiB";
pub const MILLISECONDS: &str = "ms";
pub const MICROSECONDS: &str = "us";

#[derive(Clone, Copy)]
enum Target {
    Ratio(f64),
    Value(f64),
}

/// One result of one round. Less is better.
#[derive(Clone)]
pub struct Figure {
    name: String,
    unit: &'static str,
    value: f64,
    baseline: Option<(&'static str, f64)>,
    target: Option<Target>,
}

impl Figure {
    pub fn new(name: impl Into<String>, value: f64, unit: &'static str) -> Self {
        Self {
            name: name.into(),
            unit,
            value,
            baseline: None,
            target: None,
        }
    }

    pub fn renamed(&self, name: &str) -> Self {
        let name = name.to_owned();
        Self { name, ..*self }
    }

    pub fn beside(self, baseline: &'static str, value: f64) -> Self {
        let baseline = Some((baseline, value));
        Self { baseline, ..self }
    }

    pub fn ratio_at_most(self, ratio: f64) -> Self {
        let target = Some(Target::Ratio(ratio));
        Self { target, ..self }
    }

    pub fn at_most(self, value: f64) -> Self {
        let target = Some(Target::Value(value));
        Self { target, ..self }
    }

    fn ratio(&self) -> Option<f64> {
        let (_, baseline) = self.baseline?;
        (baseline != 0.0).then(|| self.value / baseline)
    }
}

/// Samples in rising order. There is at least one.
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn new(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        (!values.is_empty()).then_some(Self(values))
    }

    /// The lowest sample that `percent` of them do not exceed.
    pub fn percentile(&self, percent: usize) -> f64 {
        self.0[(self.0.len() * percent).div_ceil(100).saturating_sub(1)]
    }

    pub fn median(&self) -> f64 {
        self.percentile(50)
    }

    /// Holds the true median with a confidence of about 95%, whatever the distribution: the number
    /// of samples below that is binomial. Up to eight samples, it is from the lowest to the highest.
    fn interval(&self) -> [f64; 2] {
        let count = self.0.len() as f64;
        let outside = (((count - 1.96 * count.sqrt()) / 2.0).round() as usize).saturating_sub(1);
        [self.0[outside], self.0[self.0.len() - 1 - outside]]
    }

    fn to_json(&self) -> Value {
        let [min, max] = [0, 100].map(|percent| self.percentile(percent));
        json!({ "median": self.median(), "min": min, "max": max, "interval": self.interval() })
    }
}

/// A figure over all rounds. Ratios are taken within each round.
pub struct Summary {
    first: Figure,
    values: Samples,
    baselines: Option<Samples>,
    ratios: Option<Samples>,
}

/// Every round has the same figures, in the same order.
pub fn summarise(rounds: &[Vec<Figure>]) -> Vec<Summary> {
    let summary = |(index, first): (usize, &Figure)| {
        let figures = || rounds.iter().map(|round| &round[index]);
        Some(Summary {
            first: first.clone(),
            values: Samples::new(figures().map(|figure| figure.value))?,
            baselines: Samples::new(figures().filter_map(|figure| Some(figure.baseline?.1))),
            ratios: Samples::new(figures().filter_map(Figure::ratio)),
        })
    };
    let first_round = rounds.iter().take(1).flatten();
    first_round.enumerate().filter_map(summary).collect()
}

impl Summary {
    fn meets_target(&self) -> Option<bool> {
        Some(match self.first.target? {
            Target::Ratio(most) => self.ratios.as_ref()?.median() <= most,
            Target::Value(most) => self.values.median() <= most,
        })
    }

    pub fn to_json(&self) -> Value {
        let target = self.first.target.map(|target| match target {
            Target::Ratio(most) => json!({ "ratio": most, "met": self.meets_target() }),
            Target::Value(most) => json!({ "value": most, "met": self.meets_target() }),
        });
        json!({
            "name": self.first.name,
            "unit": self.first.unit,
            "rounds": self.values.0.len(),
            "rv": self.values.to_json(),
            "baseline_name": self.first.baseline.map(|(name, _)| name),
            "baseline": self.baselines.as_ref().map(Samples::to_json),
            "ratio": self.ratios.as_ref().map(Samples::to_json),
            "target": target,
        })
    }
}

fn rounded(value: f64) -> String {
    let decimals = match value.abs() {
        _ if value.fract() == 0.0 => 0,
        100.0.. => 0,
        10.0.. => 1,
        _ => 3,
    };
    format!("{value:.decimals$}")
}

fn line([name, value, unit, baseline, what, ratio, range, target]: [&str; 8]) -> String {
    let line = format!(
        "{name:26} {value:>9} {unit:5} {baseline:>9} {what:20} {ratio:>6}  {range:17} {target}"
    );
    line.trim_end().to_owned()
}

pub fn heading() -> String {
    line([
        "FIGURE", "RV", "", "BASELINE", "", "RATIO", "INTERVAL", "TARGET",
    ])
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let median = |samples: &Option<Samples>| match samples {
            Some(samples) => rounded(samples.median()),
            None => String::new(),
        };
        let spread = self.ratios.as_ref().unwrap_or(&self.values);
        let range = match spread.0.len() {
            1 => String::new(),
            _ => spread.interval().map(rounded).join(".."),
        };
        let verdict = match self.meets_target() {
            Some(true) => "met",
            _ => "MISSED",
        };
        let target = match self.first.target {
            Some(Target::Ratio(most)) => format!("{most}x {verdict}"),
            Some(Target::Value(most)) => format!("{most} {verdict}"),
            None => String::new(),
        };
        f.write_str(&line([
            &self.first.name,
            &rounded(self.values.median()),
            self.first.unit,
            &median(&self.baselines),
            self.first.baseline.map_or("", |(name, _)| name),
            &median(&self.ratios),
            &range,
            &target,
        ]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_samples() {
        let samples = Samples::new((1..=200).rev().map(f64::from)).unwrap();
        let found = [0, 50, 99, 100].map(|percent| samples.percentile(percent));
        assert_eq!(found, [1.0, 100.0, 198.0, 200.0]);
    }

    #[test]
    fn intervals_are_those_of_the_sign_test() {
        let interval = |count| Samples::new((1..=count).map(f64::from)).unwrap().interval();
        let expected = [
            [1.0, 1.0],
            [1.0, 8.0],
            [2.0, 8.0],
            [10.0, 22.0],
            [40.0, 61.0],
        ];
        assert_eq!([1, 8, 9, 31, 100].map(interval), expected);
    }

    #[test]
    fn a_target_is_judged_by_the_median_of_each_rounds_ratio() {
        let verdict = |most| {
            let round = |(value, baseline)| {
                let figure = Figure::new("figure", value, INSTRUCTIONS);
                vec![figure.beside("verbs", baseline).ratio_at_most(most)]
            };
            // The ratio of the medians would be 2.
            summarise(&[(1.0, 1.0), (4.0, 4.0), (6.0, 2.0)].map(round))[0].meets_target()
        };
        assert_eq!((verdict(1.0), verdict(0.99)), (Some(true), Some(false)));
    }
}
