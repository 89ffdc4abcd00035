// SPDX-License-Identifier: GPL-2.0

//! Aligned columns of text.

use std::iter::once;
use unicode_width::UnicodeWidthStr;

#[derive(Clone, Copy)]
pub struct Column {
    title: &'static str,
    numeric: bool,
    optional: bool,
    least_width: usize,
}

impl Column {
    pub const fn text(title: &'static str) -> Self {
        Self {
            title,
            numeric: false,
            optional: false,
            least_width: title.len(),
        }
    }

    pub const fn number(title: &'static str) -> Self {
        Self {
            numeric: true,
            ..Self::text(title)
        }
    }

    /// How much room free text in the last column is worth.
    pub const fn at_least(self, least_width: usize) -> Self {
        Self {
            least_width,
            ..self
        }
    }

    /// Lets a table that is too wide leave it out.
    pub const fn optional(self) -> Self {
        Self {
            optional: true,
            ..self
        }
    }
}

/// The titles, and then a line for each row. Text in the last column may run past `width`.
pub fn lay_out(columns: &[Column], rows: &[&[String]], width: usize) -> Vec<String> {
    const GAP: &str = "  ";
    let titles: Vec<String> = columns.iter().map(|column| column.title.into()).collect();
    let lines = || once(titles.as_slice()).chain(rows.iter().copied());
    let widest = |at: usize| match columns[at] {
        column if at + 1 == columns.len() && !column.numeric => column.least_width,
        _ => lines().map(|cells| cells[at].width()).max().unwrap_or(0),
    };
    let mut shown: Vec<_> = (0..columns.len()).map(|at| (at, widest(at))).collect();
    while shown.iter().map(|(_, w)| w + GAP.len()).sum::<usize>() - GAP.len() > width {
        match shown.iter().rposition(|&(at, _)| columns[at].optional) {
            Some(last) => shown.remove(last),
            None => break,
        };
    }
    let line = |cells: &[String]| {
        let padded = shown.iter().map(|&(at, width)| {
            let padding = " ".repeat(width.saturating_sub(cells[at].width()));
            match columns[at].numeric {
                true => padding + &cells[at],
                false => cells[at].clone() + &padding,
            }
        });
        padded.collect::<Vec<_>>().join(GAP).trim_end().to_owned()
    };
    lines().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_align_and_give_way() {
        let columns = [
            Column::text("NAME"),
            Column::number("N").optional(),
            Column::text("NOTE"),
        ];
        let rows = [["計算機", "1", "a long note"], ["x", "200", ""]];
        let rows = rows.map(|row| row.map(String::from));
        let at = |width| lay_out(&columns, &[&rows[0], &rows[1]], width);
        let wide = [
            "NAME      N  NOTE",
            "計算機    1  a long note",
            "x       200",
        ];
        assert_eq!(at(17), wide);
        assert_eq!(at(16), ["NAME    NOTE", "計算機  a long note", "x"]);
        assert_eq!(at(0), at(16));
    }
}
