//! Results go to standard output, and all else to standard error.

use std::{
    fmt::Display,
    io::{self, Write},
    sync::atomic::{AtomicBool, Ordering},
};

use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// From now on, Ctrl-C does not end the process but waits for [`take_interrupt`].
pub fn catch_interrupts() -> Result<(), ctrlc::Error> {
    ctrlc::set_handler(|| INTERRUPTED.store(true, Ordering::Relaxed))
}

/// Whether Ctrl-C was pressed since the last call.
pub fn take_interrupt() -> bool {
    INTERRUPTED.swap(false, Ordering::Relaxed)
}

/// Writes a line to standard error, if anyone is there to read it.
pub fn note(message: impl Display) {
    let _ = writeln!(io::stderr(), "{message}");
}

/// A bar on standard error that only a terminal shows, and that leaves no trace.
pub fn progress(label: &'static str, length: usize) -> ProgressBar {
    styled(ProgressBar::new(length as u64), "{pos}/{len}").with_message(label)
}

/// A bar like [`progress`] that counts bytes.
pub fn download_progress() -> ProgressBar {
    styled(ProgressBar::no_length(), "{bytes}/{total_bytes}, {bytes_per_sec}")
}

fn styled(bar: ProgressBar, counts: &str) -> ProgressBar {
    let template = format!("{{msg}} {{wide_bar}} {counts}, {{eta}} left");
    let style = ProgressStyle::with_template(&template).expect("the template is valid");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}

pub fn size(bytes: usize) -> String {
    ByteSize(bytes as u64).to_string()
}

/// Prints rows in aligned columns.
pub fn print_table(rows: &[Vec<String>]) -> io::Result<()> {
    let width = |column: usize| {
        // A row's last cell may run on, since nothing follows it.
        let cells = rows.iter().filter(|row| column + 1 < row.len()).map(|row| &row[column]);
        cells.map(|cell| cell.chars().count()).max().unwrap_or(0)
    };
    let columns = rows.iter().map(Vec::len).max().unwrap_or(0);
    let widths: Vec<usize> = (0..columns).map(width).collect();
    rows.iter().try_for_each(|row| {
        let cells = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}  "));
        writeln!(io::stdout(), "{}", cells.collect::<String>().trim_end())
    })
}

pub fn print_json(value: &serde_json::Value) -> io::Result<()> {
    writeln!(io::stdout(), "{value:#}")
}

/// A row for [`print_table`], from anything that can be displayed.
macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}
pub(crate) use row;
