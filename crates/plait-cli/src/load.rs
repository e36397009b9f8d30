//! The flags that all commands share, and loading by them.

use std::{cell::LazyCell, env, panic, path::PathBuf, thread};

use anyhow::{Result, anyhow};
use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use plait_engine::{CacheFormat, Device, Engine, Format, Model, Options, Setup, hub};

use crate::{
    cache, devices,
    terminal::{self, note},
};

#[derive(Args)]
pub struct ModelArguments {
    /// A GGUF file, a safetensors folder, or ORG/NAME[:QUANT] on Hugging Face
    #[arg(help_heading = None)]
    pub model: String,
    /// Round the weights while loading them [default: run them as stored]
    #[arg(long, value_name = "FORMAT", help_heading = "Engine")]
    quantize: Option<Quantize>,
    #[command(flatten)]
    pub engine: EngineArguments,
}

#[derive(Args)]
#[command(next_help_heading = "Engine")]
pub struct EngineArguments {
    /// What computes: auto, cpu, cuda, vulkan or metal
    #[arg(long, default_value = "auto", env = "PLAIT_DEVICE")]
    device: Device,
    /// The most of a GPU's memory to use, such as 6GB [default: what is free]
    #[arg(long, value_name = "SIZE", value_parser = cache::size)]
    gpu_memory: Option<ByteSize>,
    /// How many threads compute [default: one for each physical core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// The most tokens in a sequence [default: the model's own, or the most that fit]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// Keep activations, keys and values in f32
    #[arg(long)]
    exact: bool,
    /// The format of cached keys and values [default: f16, or f32 with --exact]
    #[arg(long, value_name = "FORMAT")]
    kv: Option<Cache>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Quantize {
    Q8,
    Q4,
}

#[derive(Clone, Copy, ValueEnum)]
enum Cache {
    F32,
    F16,
    Q8,
}

impl ModelArguments {
    pub fn open(&self) -> Result<Model> {
        self.quantized(Model::open(fetch(&self.model)?)?)
    }

    pub fn quantized(&self, model: Model) -> Result<Model> {
        Ok(match self.quantize {
            Some(Quantize::Q8) => model.quantize(Format::Q8_0)?,
            Some(Quantize::Q4) => model.quantize(Format::Q4_0)?,
            None => model,
        })
    }
}

impl EngineArguments {
    /// With no room for checkpoints, which only a command that meets a text again has use for.
    pub fn options(&self) -> Result<Options> {
        let instructions = env::var("PLAIT_INSTRUCTIONS").ok().filter(|name| !name.is_empty());
        let instructions = instructions.map(|name| name.parse()).transpose();
        Ok(Options {
            device: self.device,
            gpu_memory: self.gpu_memory.map(|size| size.0 as usize),
            kernel_cache: cache::KERNELS.get().cloned(),
            threads: self.threads,
            context: self.context,
            exact: self.exact,
            cache: self.kv.map(|cache| match cache {
                Cache::F32 => CacheFormat::F32,
                Cache::F16 => CacheFormat::F16,
                Cache::Q8 => CacheFormat::Q8,
            }),
            instructions: instructions.map_err(|error| anyhow!("PLAIT_INSTRUCTIONS: {error}"))?,
            checkpoint_bytes: Some(0),
            ..Options::default()
        })
    }
}

/// The path of a model, which is downloaded if need be.
pub fn fetch(model: &str) -> Result<PathBuf> {
    let bar = LazyCell::new(terminal::download_progress);
    Ok(hub::resolve(model, &mut |hub::Progress { file, done, total }| {
        bar.set_length(total);
        bar.set_position(done);
        if bar.message() != file {
            bar.set_message(file.to_owned());
            // What a resumed file starts with is no measure of speed.
            bar.reset_eta();
        }
    })?)
}

/// Fits a model to the machine, and tells the user of each compromise.
pub fn fit(model: &Model, options: &Options) -> Result<Setup> {
    let setup = Setup::closest(model, options)?;
    setup.notes().iter().for_each(|text| note(format_args!("note: {text}")));
    setup.check_memory()?;
    if options.device != Device::Cpu {
        note(format_args!("device: {}", devices::describe(&setup)));
    }
    if let Some(hosted) = devices::describe_hosted(&setup) {
        let available = terminal::size(setup.available_bytes());
        note(format_args!("note: the GPU has {available}, so these are on the CPU: {hosted}"));
    }
    let (context, own) = (setup.context(), model.context());
    if setup.streams_experts() {
        let available = terminal::size(setup.available_bytes());
        let place = if setup.gpu().is_some() { "main memory" } else { &available };
        note(format_args!("note: the experts do not fit in {place}, and stream from disk"));
    }
    if context > own {
        note(format_args!("note: a context of {context} is more than the model's own, {own}"));
    } else if context < own && options.context.is_none() {
        note(format_args!("note: the context is {context}, since the model's {own} do not fit"));
    }
    Ok(setup)
}

/// Packs the weights while `prepare` runs. If that fails, the packing is not waited for.
pub fn pack_while<T>(
    setup: Setup,
    prepare: impl FnOnce(&Setup) -> Result<T>,
) -> Result<(Engine, T)> {
    let packed = setup.clone();
    let packing = thread::spawn(|| Engine::new(packed));
    let prepared = prepare(&setup)?;
    Ok((packing.join().unwrap_or_else(|panic| panic::resume_unwind(panic))?, prepared))
}
