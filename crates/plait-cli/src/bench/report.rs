//! The benchmark's figures, as a table or as JSON.

use std::{fs, io, time::Duration};

use plait_engine::{Model, Setup, Stage, Work};
use serde_json::{Map, Value, json};

use super::{Arguments, Part, Timed};
use crate::{
    devices,
    terminal::{self, row},
};

const PARTS: [&str; 2] = ["prefill", "decode"];

fn stage_name(stage: Stage) -> &'static str {
    match stage {
        Stage::Projections => "projections",
        Stage::FeedForward => "feed-forward",
        Stage::Recurrence => "recurrence",
        Stage::Attention => "attention",
        Stage::Rest => "rest",
    }
}

/// Time and work, for the whole of a part or for one stage of it.
struct Rates {
    milliseconds_per_token: f64,
    share: f64,
    gops: f64,
    gbps: f64,
}

impl Part {
    /// The mean of the repetitions' tokens a second, and their standard deviation.
    fn speed(&self) -> (f64, f64) {
        let speeds = self.times.iter().map(|time| self.tokens as f64 / time.as_secs_f64());
        let count = self.times.len() as f64;
        let mean = speeds.clone().sum::<f64>() / count;
        let squares: f64 = speeds.map(|speed| (speed - mean).powi(2)).sum();
        (mean, (squares / (count - 1.0).max(1.0)).sqrt())
    }

    /// Vulkan and Metal do not time stages.
    fn has_stages(&self) -> bool {
        self.stages.iter().any(|time| !time.is_zero())
    }

    fn rates(&self, stage: Option<Stage>) -> Rates {
        let total: Duration = self.times.iter().sum();
        let (time, work) = match stage {
            None => (total, self.work.into_iter().fold(Work::default(), |sum, work| sum + work)),
            // The rest includes the time outside the model, such as sampling.
            Some(Stage::Rest) => {
                let outside = total.saturating_sub(self.stages.iter().sum());
                (self.stages[Stage::Rest as usize] + outside, self.work[Stage::Rest as usize])
            }
            Some(stage) => (self.stages[stage as usize], self.work[stage as usize]),
        };
        let nanoseconds = time.as_nanos() as f64 / self.times.len() as f64;
        Rates {
            milliseconds_per_token: nanoseconds / 1e6 / self.tokens as f64,
            share: time.div_duration_f64(total),
            gops: work.operations / nanoseconds.max(1.0),
            gbps: work.bytes / nanoseconds.max(1.0),
        }
    }
}

/// The most memory that the process has held, where the system tells.
fn peak_memory() -> Option<usize> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(peak.trim().strip_suffix(" kB")?.parse::<usize>().ok()? * 1024)
}

pub(super) fn print(
    arguments: &Arguments,
    model: &Model,
    setup: &Setup,
    load: Duration,
    timed: &[Timed],
) -> io::Result<()> {
    if arguments.json {
        let shared = json!({
            "model": arguments.model.model,
            "layers": model.layers().len(),
            "device": setup.device().to_string(),
            "gpu": setup.gpu().map(|gpu| &gpu.name),
            "hosted": setup.hosted(),
            "threads": setup.threads(),
            "instructions": setup.instructions().to_string(),
            "repetitions": arguments.repetitions,
            "load_seconds": load.as_secs_f64(),
            "peak_memory_bytes": peak_memory(),
            "gpu_memory_bytes": setup.gpu().map(|_| setup.total_bytes()),
        });
        let all: Value = timed.iter().map(|timed| object(shared.clone(), timed)).collect();
        return terminal::print_json(if arguments.cases.is_empty() { &all[0] } else { &all });
    }
    let mut rows = vec![row!["model", arguments.model.model]];
    rows.extend(arguments.layers.map(|_| row!["layers", model.layers().len()]));
    rows.push(row!["device", devices::describe(setup)]);
    rows.extend(devices::describe_hosted(setup).map(|hosted| row!["on the CPU", hosted]));
    rows.push(row!["loaded in", format!("{:.2} s", load.as_secs_f64())]);
    rows.extend(peak_memory().map(|peak| row!["peak memory", terminal::size(peak)]));
    rows.extend(setup.gpu().map(|_| row!["GPU memory", terminal::size(setup.total_bytes())]));
    rows.extend(timed.iter().flat_map(table));
    terminal::print_table(&rows)
}

fn table((case, parts): &Timed) -> Vec<Vec<String>> {
    let mut rows =
        Vec::from_iter(case.sequences.into_iter().flat_map(|n| [row![], row!["sequences", n]]));
    for (name, part) in PARTS.into_iter().zip(parts) {
        let Some(part) = part else { continue };
        let ((mean, spread), depth) = (part.speed(), part.depth);
        let speed =
            format!("{mean:.2} ± {spread:.2} tokens/s ({} tokens at depth {depth})", part.tokens);
        rows.extend([row![], row![name, speed], row!["", "ms/token", "share", "GOP/s", "GB/s"]]);
        let stages = Stage::ALL.into_iter().filter(|_| part.has_stages());
        for stage in stages.map(Some).chain([None]) {
            let Rates { milliseconds_per_token, share, gops, gbps } = part.rates(stage);
            let mut row = row![
                format!("  {}", stage.map_or("all", stage_name)),
                format!("{milliseconds_per_token:8.3}"),
                format!("{:4.0}%", 100.0 * share),
            ];
            if gops > 0.0 {
                row.extend([format!("{gops:5.0}"), format!("{gbps:4.1}")]);
            }
            rows.push(row);
        }
    }
    rows
}

fn object(mut object: Value, (case, parts): &Timed) -> Value {
    let sizes = [case.prompt, case.generate, case.depth, case.width()];
    for (key, size) in ["prompt", "generate", "depth", "sequences"].into_iter().zip(sizes) {
        object[key] = size.into();
    }
    for (name, part) in PARTS.into_iter().zip(parts) {
        let values = part.as_ref().map(|part| {
            let ((mean, spread), all) = (part.speed(), part.rates(None));
            let stages = Stage::ALL.map(|stage| {
                let time = part.rates(Some(stage)).milliseconds_per_token;
                (stage_name(stage).replace('-', "_"), time.into())
            });
            let stages = part.has_stages().then(|| Map::from_iter(stages)).into();
            [mean.into(), spread.into(), all.gops.into(), all.gbps.into(), stages]
        });
        let keys = ["tps", "tps_stddev", "gops", "gbps", "stage_ms"];
        for (key, value) in keys.into_iter().zip(values.unwrap_or_default()) {
            object[format!("{name}_{key}")] = value;
        }
    }
    object
}
