//! The sizes of state.

use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering},
};

use crate::{CacheFormat, Log, LogId, Plan, RegisterId, Settings};

/// Entries in a page of a log. Where two texts part, one page of every log is copied, and on
/// Gemma 4 31B that is 0.9 MB for each entry.
pub const PAGE_ENTRIES: usize = 16;

/// Registers start on cache lines.
const REGISTER_ALIGNMENT: usize = 16;

/// The sizes and formats of a plan's state under some settings.
#[derive(Debug)]
pub struct StateLayout {
    /// Tells this layout's states from any other's.
    pub(crate) id: u64,
    pub(crate) logs: Vec<(Log, CacheFormat)>,
    registers: Vec<Range<usize>>,
    vocabulary: usize,
    settings: Settings,
    /// Counts steps, so that a draft is known to be from the latest.
    pub(crate) steps: AtomicU64,
}

impl StateLayout {
    /// Lays out the state that `plan` declares.
    pub fn new(plan: &Plan, settings: &Settings) -> Self {
        Self::with_formats(plan, settings, |_| settings.cache)
    }

    /// The same for a backend that cannot keep every log in the settings' format.
    pub fn with_formats(
        plan: &Plan,
        settings: &Settings,
        format: impl Fn(&Log) -> CacheFormat,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let format = |log: &Log| if log.exact { CacheFormat::F32 } else { format(log) };
        let mut end = 0_usize;
        let registers = plan.registers().iter().map(|&elements| {
            let start = end.next_multiple_of(REGISTER_ALIGNMENT);
            end = start + elements;
            start..end
        });
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            logs: plan.logs().iter().map(|log| (*log, format(log))).collect(),
            registers: registers.collect(),
            vocabulary: plan.vocabulary(),
            settings: *settings,
            steps: AtomicU64::new(0),
        }
    }

    /// The settings it was made for.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The number of token ids that a step accepts.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// A log and the format of its entries.
    pub fn log(&self, log: LogId) -> (Log, CacheFormat) {
        self.logs[log.0]
    }

    /// A register's elements within a state's block of registers.
    pub fn register(&self, register: RegisterId) -> Range<usize> {
        self.registers[register.0].clone()
    }

    /// The size of a state's registers.
    pub fn register_bytes(&self) -> usize {
        self.registers.last().map_or(0, |last| last.end * size_of::<f32>())
    }

    /// The most memory that a sequence takes on its way to `tokens` tokens.
    pub fn bytes_for(&self, tokens: usize) -> usize {
        let logs = self.logs.iter().map(|(log, format)| {
            self.most_pages(log, tokens).saturating_mul(page_bytes(log, *format))
        });
        logs.fold(self.register_bytes(), usize::saturating_add)
    }

    /// The most memory that reading `tokens` more tokens adds to any sequence, copies of shared
    /// blocks included.
    pub fn growth_bytes(&self, tokens: usize) -> usize {
        let pages = self.logs.iter().map(|(log, format)| page_bytes(log, *format));
        self.bytes_for(tokens) + pages.sum::<usize>()
    }

    /// The size of what [`State::save_logs`] gives for some tokens.
    pub fn saved_log_bytes(&self, tokens: Range<usize>) -> usize {
        let bytes = |(log, format): &(Log, CacheFormat)| {
            log.still_visible(tokens.clone()).len() * format.entry_bytes(log.width)
        };
        self.logs.iter().map(bytes).sum()
    }

    /// The most pages of a log that a sequence holds on its way to `tokens` tokens.
    pub fn most_pages(&self, log: &Log, tokens: usize) -> usize {
        let all = (tokens / log.stride).div_ceil(PAGE_ENTRIES);
        // A step holds its first token's window and its own entries, which may straddle a page.
        let in_window =
            |window: usize| (window + self.settings.max_rows).div_ceil(PAGE_ENTRIES) + 1;
        log.window.map_or(all, |window| all.min(in_window(window)))
    }
}

pub(crate) fn page_bytes(log: &Log, format: CacheFormat) -> usize {
    PAGE_ENTRIES * format.entry_bytes(log.width)
}
