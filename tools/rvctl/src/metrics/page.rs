// SPDX-License-Identifier: GPL-2.0

//! Prometheus's text format.

use std::fmt::{Display, Write};

/// A name, its help, and how to read it from a `T`. A name that ends in `_total` is a counter's.
pub type Family<T> = (&'static str, &'static str, fn(&T) -> u64);

/// Formats `name = value` pairs. The values are printable, so they hold no line break.
macro_rules! labels {
    ($($name:ident = $value:expr),+) => {
        [$(format!(
            concat!(stringify!($name), "=\"{}\""),
            $value.to_string().replace('\\', r"\\").replace('"', "\\\"")
        )),+].join(",")
    };
}
pub(super) use labels;

#[derive(Default)]
pub struct Page(pub String);

impl Page {
    pub fn families<T>(&mut self, families: &[Family<T>], subjects: &[(String, &T)]) {
        for (name, help, read) in families {
            let samples = subjects
                .iter()
                .map(|(labels, it)| (labels.clone(), read(it)));
            self.family(name, help, samples);
        }
    }

    pub fn family(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (String, impl Display)>,
    ) {
        let counts = name.ends_with("_total");
        self.heading(name, help, if counts { "counter" } else { "gauge" });
        for (labels, value) in samples {
            self.sample(name, &labels, value);
        }
    }

    /// A family of one series without labels, or of none.
    pub fn single(&mut self, name: &str, help: &str, value: Option<u64>) {
        self.family(name, help, value.map(|value| (String::new(), value)));
    }

    /// Each sample has a sum and a count.
    pub fn summary<'a>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (&'a String, f64, u64)>,
    ) {
        self.heading(name, help, "summary");
        for (labels, sum, count) in samples {
            self.sample(&format!("{name}_sum"), labels, sum);
            self.sample(&format!("{name}_count"), labels, count);
        }
    }

    fn heading(&mut self, name: &str, help: &str, kind: &str) {
        let _ = writeln!(self.0, "# HELP {name} {help}\n# TYPE {name} {kind}");
    }

    fn sample(&mut self, name: &str, labels: &str, value: impl Display) {
        let _ = match labels {
            "" => writeln!(self.0, "{name} {value}"),
            _ => writeln!(self.0, "{name}{{{labels}}} {value}"),
        };
    }
}
