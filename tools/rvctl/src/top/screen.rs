// SPDX-License-Identifier: GPL-2.0

//! Drawing `top`, and what its keys do.

use super::sample::{Row, Sample, Table};
use crate::{model::Health, table::lay_out};
use ratatui::{
    Frame,
    crossterm::event::KeyCode,
    layout::{Constraint, Layout, Rect},
    style::{Style, Stylize},
    text::{Line, Text},
    widgets::{Block, Borders},
};
use std::cmp::Reverse;

const TABLES: usize = 3;
/// A table's name and its titles.
const HEADING_LINES: usize = 2;

pub struct Screen {
    sample: Sample,
    /// The table that scrolls.
    focus: usize,
    /// The first row that each table shows. Drawing brings it into range.
    first: [usize; TABLES],
    /// How many rows each had room for.
    room: [usize; TABLES],
    busiest_first: bool,
}

impl Screen {
    pub fn new(sample: Sample) -> Self {
        Self {
            sample,
            focus: TABLES - 1,
            first: [0; TABLES],
            room: [0; TABLES],
            busiest_first: true,
        }
    }

    pub fn show(&mut self, sample: Sample) {
        self.sample = sample;
    }

    pub fn press(&mut self, key: KeyCode) {
        let (first, page) = (&mut self.first[self.focus], self.room[self.focus]);
        match key {
            KeyCode::Tab => self.focus = (self.focus + 1) % TABLES,
            KeyCode::BackTab => self.focus = (self.focus + TABLES - 1) % TABLES,
            KeyCode::Up | KeyCode::Char('k') => *first = first.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => *first = first.saturating_add(1),
            KeyCode::PageUp => *first = first.saturating_sub(page),
            KeyCode::PageDown | KeyCode::Char(' ') => *first = first.saturating_add(page),
            KeyCode::Home | KeyCode::Char('g') => *first = 0,
            KeyCode::End | KeyCode::Char('G') => *first = usize::MAX,
            KeyCode::Char('s') => self.busiest_first ^= true,
            _ => {}
        }
    }

    pub fn draw(&mut self, frame: &mut Frame<'_>) {
        use Constraint::{Fill, Length};
        let [summary, body, help] =
            Layout::vertical([Length(2), Fill(1), Length(1)]).areas(frame.area());
        let lines = self.sample.summary.iter().map(String::as_str);
        frame.render_widget(Text::from_iter(lines), summary);

        let lines = usize::from(body.height).saturating_sub(TABLES * HEADING_LINES);
        let wanted = self.sample.tables.each_ref().map(|table| table.rows.len());
        self.room = share(lines, wanted, self.focus);
        let heights = self.room.map(|rows| Length((rows + HEADING_LINES) as u16));
        let areas: [Rect; TABLES] = Layout::vertical(heights).areas(body);
        for (at, area) in areas.into_iter().enumerate() {
            self.first[at] = self.first[at].min(wanted[at] - self.room[at]);
            self.draw_table(frame, at, area);
        }

        let order = match self.busiest_first {
            true => "troubled, then busiest",
            false => "by number",
        };
        let keys = format!("q quit   Tab next table   Up Down PgUp PgDn   s order: {order}");
        frame.render_widget(keys.dim(), help);
    }

    fn draw_table(&self, frame: &mut Frame<'_>, at: usize, area: Rect) {
        let Table {
            name,
            columns,
            rows,
        } = &self.sample.tables[at];
        let mut rows: Vec<&Row> = rows.iter().collect();
        if self.busiest_first {
            rows.sort_by_key(|row| Reverse((row.health, row.load)));
        }
        let (first, room, total) = (self.first[at], self.room[at], rows.len());
        let title = match room {
            0 => format!(" {name}: {total} "),
            _ if room == total => format!(" {name}: {total} "),
            _ => format!(" {name}: {}-{} of {total} ", first + 1, first + room),
        };
        let title = match at == self.focus {
            true => title.reversed(),
            false => title.into(),
        };
        let block = Block::new().borders(Borders::TOP).title(title);

        // All rows set the widths, so that scrolling does not move the columns.
        let cells: Vec<_> = rows.iter().map(|row| row.cells.as_slice()).collect();
        let mut lines = lay_out(columns, &cells, area.width.into()).into_iter();
        let mut text = Text::from(lines.next().unwrap_or_default().bold());
        let visible = lines.zip(&rows).skip(first).take(room);
        text.extend(visible.map(|(line, row)| Line::styled(line, style(row.health))));
        frame.render_widget(text, block.inner(area));
        frame.render_widget(block, area);
    }
}

/// Deals `lines` out to the tables that have more to show. The one in focus gets three at a time.
fn share(mut lines: usize, wanted: [usize; TABLES], focus: usize) -> [usize; TABLES] {
    let mut given = [0; TABLES];
    let mut turns = (0..TABLES).chain([focus; 2]).cycle();
    while lines > 0 && given != wanted {
        if let Some(at) = turns.next().filter(|&at| given[at] < wanted[at]) {
            given[at] += 1;
            lines -= 1;
        }
    }
    given
}

fn style(health: Health) -> Style {
    match health {
        Health::Up | Health::Starting => Style::new(),
        Health::Recovering => Style::new().yellow(),
        Health::Failed => Style::new().red().bold(),
        Health::Closed => Style::new().dim(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Node;
    use ratatui::{Terminal, backend::TestBackend};
    use rv::{status, sys::*};

    /// A job of 128 ranks, of which number `n` sends `n` KiB a second.
    fn node_after(seconds: u64) -> Node {
        let rank = |n: u32| {
            let mut rank = rv_status_rank::default();
            (rank.id, rank.rv_index, rank.pid) = (n.into(), n, 4_000_000 + n);
            rank.events.send_write_bytes = u64::from(n) * 1024 * seconds;
            rank
        };
        let job = status::Job {
            ranks: (0..128).map(rank).collect(),
            ..Default::default()
        };
        let mut node = status::Node::default();
        node.record.time_ns = seconds * 1_000_000_000;
        node.devices.push(status::Device {
            jobs: vec![job],
            ..Default::default()
        });
        Node::new(&(&node).into(), "1.6")
    }

    fn screen() -> Screen {
        Screen::new(Sample::between(&node_after(10), &node_after(12)))
    }

    fn picture(screen: &mut Screen, width: u16, height: u16) -> String {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(|frame| screen.draw(frame)).unwrap();
        terminal.backend().to_string()
    }

    #[test]
    fn the_busiest_rank_comes_first_and_the_last_can_be_reached() {
        let mut screen = screen();
        let start = picture(&mut screen, 80, 24);
        assert!(start.contains("Ranks: 1-14 of 128"), "{start}");
        assert!(start.contains("127  4000127    127K"), "{start}");
        screen.press(KeyCode::End);
        screen.press(KeyCode::PageDown);
        let end = picture(&mut screen, 80, 24);
        assert!(end.contains("115-128 of 128"), "{end}");
        assert!(end.contains("1  4000001    1.0K"), "{end}");
    }

    #[test]
    fn a_tiny_terminal_shows_what_fits() {
        for (width, height) in [(1, 0), (1, 1), (3, 5), (200, 3), (10, 9)] {
            let picture = picture(&mut screen(), width, height);
            assert_eq!(picture.contains("rv:"), width >= 3, "{picture}");
        }
    }

    #[test]
    fn no_table_takes_all_the_room() {
        assert_eq!(share(15, [1, 2, 128], 2), [1, 2, 12]);
        assert_eq!(share(15, [50, 50, 50], 1), [3, 9, 3]);
        assert_eq!(share(15, [1, 0, 2], 0), [1, 0, 2]);
    }
}
