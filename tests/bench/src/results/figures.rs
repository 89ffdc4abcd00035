// SPDX-License-Identifier: GPL-2.0

//! The figures of a whole run, as `rv-bench --json` writes them.

use crate::Result;
use serde_json::Value;

/// The job that the projection is for.
const NODES: f64 = 1000.0;
const RANKS: f64 = 128.0;

pub struct Figures(pub Vec<Value>);

fn name(figure: &Value) -> &str {
    figure["name"].as_str().unwrap_or_default()
}

impl Figures {
    fn find(&self, wanted: &str) -> Option<&Value> {
        self.0.iter().find(|figure| name(figure) == wanted)
    }

    /// `side` is `rv` or `baseline`.
    fn median(&self, name: &str, side: &str) -> Result<f64> {
        let median = self.find(name).and_then(|it| it[side]["median"].as_f64());
        Ok(median.ok_or_else(|| format!("there is no figure {name}"))?)
    }

    /// A target that could not be judged is missed too.
    pub fn missed_targets(&self) -> Vec<&str> {
        let missed = |it: &&Value| !it["target"].is_null() && it["target"]["met"] != true;
        self.0.iter().filter(missed).map(name).collect()
    }

    pub fn has_both_sweeps(&self) -> bool {
        self.find("ranks/1/qps").is_some() && self.find("peers/1/qps").is_some()
    }

    /// The rows `ranks` and `peers` as lines of SWEEP/QUANTITY, COUNT, RV and VERBS, for `scale.gp`.
    pub fn sweeps(&self) -> String {
        let line = |figure: &Value| {
            let [
                sweep @ ("ranks" | "peers"),
                count,
                quantity @ ("qps" | "memory" | "time"),
            ] = Vec::from_iter(name(figure).split('/'))[..]
            else {
                return None;
            };
            let count: u32 = count.parse().ok()?;
            let [rv, verbs] = ["rv", "baseline"].map(|side| &figure[side]["median"]);
            Some(format!("{sweep}/{quantity}\t{count}\t{rv}\t{verbs}\n"))
        };
        self.0.iter().filter_map(line).collect()
    }

    /// Extends the slopes of both sweeps. Gives what a node spends with rv, and with verbs.
    fn project(&self, quantity: &str) -> Result<[f64; 2]> {
        let rv = |point| self.median(&format!("{point}/{quantity}"), "rv");
        let handle = match quantity {
            "qps" => 0.0,
            _ => rv("peers/handle")?,
        };
        let rank = (rv("ranks/128")? - rv("ranks/1")?) / 127.0;
        // Each peer of that sweep came with a connection and 15 further handles.
        let peer = (rv("peers/80")? - rv("peers/1")?) / 79.0 - 15.0 * handle;
        let (further_ranks, peers) = (RANKS - 1.0, NODES - 1.0);
        let further_peers = (peers - 1.0) * (peer + further_ranks * handle);
        let qp = self.median(&format!("ranks/1/{quantity}"), "baseline")?;
        Ok([
            rv("ranks/1")? + further_ranks * rank + further_peers,
            qp * RANKS * RANKS * peers,
        ])
    }

    pub fn projection(&self) -> Result<String> {
        let mut text = format!(
            "A projection, not a measurement: one of {NODES} nodes with {RANKS} ranks each"
        );
        let quantities = [
            ("qps", 1, "QPs"),
            ("memory", 1 << 20, "GiB"),
            ("time", 1000, "s"),
        ];
        for (quantity, scale, unit) in quantities {
            let in_units = |value: f64| (value / f64::from(scale) * 10.0).round() / 10.0;
            let [rv, verbs] = self.project(quantity)?.map(in_units);
            text +=
                &format!("\n  {quantity}: {rv} {unit} with rv, {verbs} with a QP per rank pair");
        }
        Ok(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn figures(values: &[(&str, u32)]) -> Figures {
        let figure = |&(name, rv)| json!({ "name": name, "rv": { "median": rv }, "baseline": { "median": 2 } });
        Figures(values.iter().map(figure).collect())
    }

    #[test]
    fn only_a_target_that_is_known_to_be_met_passes() {
        let figures = Figures(vec![
            json!({ "name": "met", "target": { "ratio": 1.35, "met": true } }),
            json!({ "name": "missed", "target": { "ratio": 0.85, "met": false } }),
            json!({ "name": "no ratio", "target": { "ratio": 2, "met": null } }),
            json!({ "name": "no target", "target": null }),
        ]);
        assert_eq!(figures.missed_targets(), ["missed", "no ratio"]);
    }

    #[test]
    fn a_projection_extends_each_slope_and_needs_each_figure() {
        // A node of 1,000, with 10 for each rank, 100 for each peer and 1 for each handle.
        let memory = [
            ("peers/handle/memory", 1),
            ("ranks/1/memory", 1000),
            ("ranks/128/memory", 1000 + 127 * 10),
            ("peers/1/memory", 1165),
            ("peers/80/memory", 1165 + 79 * 115),
        ];
        let expected = [1000 + 127 * 10 + 998 * (100 + 127), 2 * 128 * 128 * 999];
        let projected = figures(&memory).project("memory").unwrap();
        assert_eq!(projected, expected.map(f64::from));
        assert!(figures(&memory[1..]).project("memory").is_err());
    }

    #[test]
    fn only_points_of_a_sweep_are_plotted() {
        let names = ["ranks/4/qps", "ranks/128/close", "peers/handle/time", "hit"];
        let sweeps = figures(&names.map(|name| (name, 5))).sweeps();
        assert_eq!(sweeps, "ranks/qps\t4\t5\t2\n");
    }
}
