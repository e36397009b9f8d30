//! Figures in Prometheus's text format.

use std::{
    collections::BTreeMap,
    fmt::{self, Display},
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use plait_engine::Setup;

/// In the order of [`NAMES`].
#[derive(Clone, Copy)]
pub enum Metric {
    CachedTokens,
    ReadTokens,
    GeneratedTokens,
    DraftedTokens,
    AcceptedTokens,
    Running,
    Waiting,
    StateBytes,
    StateBudget,
    CheckpointBytes,
    CheckpointBudget,
    WeightBytes,
    Context,
}

const NAMES: [(&str, &str); Metric::Context as usize + 1] = [
    ("plait_cached_tokens_total", "Prompt tokens that came from the cache."),
    ("plait_read_tokens_total", "Prompt tokens that were computed."),
    ("plait_generated_tokens_total", "Tokens of replies."),
    ("plait_drafted_tokens_total", "Tokens guessed ahead."),
    ("plait_accepted_tokens_total", "Guesses that were right."),
    ("plait_running_replies", "Replies that are being computed."),
    ("plait_waiting_replies", "Replies in the queue."),
    ("plait_state_bytes", "Memory of checkpoints and running replies."),
    ("plait_state_budget_bytes", "The most memory for checkpoints and running replies."),
    ("plait_checkpoint_bytes", "Memory of checkpoints."),
    ("plait_checkpoint_budget_bytes", "The most memory for checkpoints."),
    ("plait_weight_bytes", "Memory of weights and buffers."),
    ("plait_context_tokens", "The most tokens in a prompt and its reply."),
];

/// The upper bounds, in seconds, of the buckets for the time to the first token.
const BUCKETS: [f64; 9] = [0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, f64::INFINITY];

#[derive(Default)]
pub struct Metrics {
    values: [AtomicUsize; NAMES.len()],
    requests: Mutex<Requests>,
}

#[derive(Default)]
struct Requests {
    by_end: BTreeMap<&'static str, usize>,
    first_tokens_within: [usize; BUCKETS.len()],
    first_token_seconds: f64,
}

impl Metrics {
    pub fn new(setup: &Setup) -> Self {
        let metrics = Self::default();
        metrics.set(Metric::StateBudget, setup.state_budget());
        metrics.set(Metric::CheckpointBudget, setup.checkpoint_budget());
        metrics.set(Metric::WeightBytes, setup.weight_bytes());
        metrics.set(Metric::Context, setup.context());
        metrics
    }

    pub fn add(&self, metric: Metric, amount: usize) {
        self.values[metric as usize].fetch_add(amount, Relaxed);
    }

    pub fn set(&self, metric: Metric, value: usize) {
        self.values[metric as usize].store(value, Relaxed);
    }

    pub fn count_request(&self, end: &'static str, first_token: Option<Duration>) {
        let mut requests = self.requests();
        *requests.by_end.entry(end).or_default() += 1;
        if let Some(seconds) = first_token.map(|time| time.as_secs_f64()) {
            requests.first_token_seconds += seconds;
            for (count, bound) in requests.first_tokens_within.iter_mut().zip(BUCKETS) {
                *count += usize::from(seconds <= bound);
            }
        }
    }

    fn requests(&self) -> MutexGuard<'_, Requests> {
        self.requests.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Display for Metrics {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let introduce = |name: &str, kind: &str, help: &str| {
            format!("# HELP {name} {help}\n# TYPE {name} {kind}")
        };
        let resident = memory_stats::memory_stats().map(|memory| {
            (("process_resident_memory_bytes", "Memory of the process."), memory.physical_mem)
        });
        let values = self.values.iter().map(|value| value.load(Relaxed));
        for ((name, help), value) in NAMES.into_iter().zip(values).chain(resident) {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            writeln!(out, "{}\n{name} {value}", introduce(name, kind, help))?;
        }

        let (name, requests) = ("plait_requests_total", self.requests());
        writeln!(out, "{}", introduce(name, "counter", "Requests, by how they ended."))?;
        for (end, count) in &requests.by_end {
            writeln!(out, "{name}{{end=\"{end}\"}} {count}")?;
        }

        let name = "plait_first_token_seconds";
        writeln!(out, "{}", introduce(name, "histogram", "From a request to its first token."))?;
        for (count, bound) in requests.first_tokens_within.iter().zip(BUCKETS) {
            let bound = if bound.is_finite() { bound.to_string() } else { "+Inf".into() };
            writeln!(out, "{name}_bucket{{le=\"{bound}\"}} {count}")?;
        }
        let [.., count] = requests.first_tokens_within;
        writeln!(out, "{name}_sum {}\n{name}_count {count}", requests.first_token_seconds)
    }
}
