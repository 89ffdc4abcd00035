// SPDX-License-Identifier: GPL-2.0

//! `rvctl top`: the loop that reads the module and the keyboard.

mod sample;
mod screen;

use crate::{
    cli,
    model::Node,
    module::{Module, Unavailable},
};
use anyhow::{Context, Result, ensure};
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event, KeyCode, KeyModifiers},
};
use sample::Sample;
use screen::Screen;
use signal_hook::consts::{SIGINT, SIGTERM};
use std::{
    io::{self, IsTerminal},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

/// The longest that a signal goes unnoticed, and the wait for the first rates.
const TICK: Duration = Duration::from_millis(250);

pub fn run(options: &cli::Top) -> Result<()> {
    let first = read(options)?;
    ensure!(
        io::stdout().is_terminal(),
        "top needs a terminal; in scripts, use `rvctl status --json`"
    );
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, stop.clone())?;
    }
    let mut terminal = ratatui::try_init().context("cannot set up the terminal")?;
    let result = watch(&mut terminal, first, options, &stop);
    ratatui::restore();
    result
}

/// Opens the module for each reading, so that it can be unloaded in between.
fn read(options: &cli::Top) -> Result<Node> {
    Ok(options.filter.narrow(Module::open()?.snapshot()?))
}

fn watch(
    terminal: &mut DefaultTerminal,
    first: Node,
    options: &cli::Top,
    stop: &AtomicBool,
) -> Result<()> {
    let interval = options.interval;
    let mut screen = Screen::new(Sample::between(&first, &first));
    let mut earlier = Some(first);
    let mut due = Instant::now() + interval.min(TICK);
    let mut changed = true;
    while !stop.load(Relaxed) {
        if changed {
            terminal.draw(|frame| screen.draw(frame))?;
        }
        changed = event::poll(due.saturating_duration_since(Instant::now()).min(TICK))?;
        if let Some(Event::Key(key)) = changed.then(event::read).transpose()? {
            match (key.code, key.modifiers) {
                (KeyCode::Char('q'), _) | (KeyCode::Char('c'), KeyModifiers::CONTROL) => break,
                (code, _) => screen.press(code),
            }
        }
        if Instant::now() >= due {
            earlier = match read(options) {
                Ok(node) => {
                    screen.show(Sample::between(earlier.as_ref().unwrap_or(&node), &node));
                    Some(node)
                }
                Err(error) => {
                    screen.show(Sample::without_module(error.downcast::<Unavailable>()?));
                    None
                }
            };
            due = Instant::now() + interval;
            changed = true;
        }
    }
    Ok(())
}
