//! `plait cache`, and the flags of commands that keep states on disk.

use std::{
    io::{self, Write},
    path::PathBuf,
    sync::OnceLock,
    time::Duration,
};

use anyhow::Result;
use bytesize::ByteSize;
use clap::{ArgMatches, Args, FromArgMatches, Subcommand};
use plait_engine::disk::{self, CachedModel, DiskOptions};

use crate::terminal::{self, row};

#[derive(Args)]
struct Place {
    /// Where states and GPU kernels are kept [default: plait in your cache folder]
    #[arg(long, value_name = "FOLDER", global = true)]
    cache_dir: Option<PathBuf>,
}

impl Place {
    fn folder(&self) -> PathBuf {
        self.cache_dir.clone().unwrap_or_else(|| DiskOptions::default().folder)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Disk cache")]
pub struct DiskFlags {
    #[command(flatten)]
    place: Place,
    /// Keep no states or GPU kernels on disk
    #[arg(long)]
    no_disk_cache: bool,
    /// The most that the cache takes, such as 500MB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    #[arg(default_value_t = ByteSize(DiskOptions::default().max_bytes))]
    cache_size: ByteSize,
    /// How long an unused state is kept, such as 12h
    #[arg(long, value_name = "TIME", default_value_t = DiskOptions::default().max_age.into())]
    cache_age: humantime::Duration,
}

/// The cache folder for compiled kernels, unless the cache is off.
pub static KERNELS: OnceLock<PathBuf> = OnceLock::new();

/// Every command that loads a model keeps kernels, though only some have [`DiskFlags`].
pub fn place_kernels(matches: &ArgMatches) {
    let has_them = |flags: &&ArgMatches| flags.ids().any(|id| id == "no_disk_cache");
    let flags = matches.subcommand().map(|(_, flags)| flags).filter(has_them);
    let options = match flags.map(DiskFlags::from_arg_matches) {
        Some(flags) => flags.ok().and_then(|flags| flags.options()),
        None => Some(DiskOptions::default()),
    };
    if let Some(options) = options {
        KERNELS.get_or_init(|| options.folder);
    }
}

/// A bare number would be bytes, which nobody means, and so small a limit empties the cache.
pub fn size(text: &str) -> Result<ByteSize, String> {
    let size = text.parse().ok().filter(|_| text.ends_with(char::is_alphabetic));
    size.ok_or_else(|| "expected a number and a unit, such as 500MB or 20GiB".into())
}

impl DiskFlags {
    /// Whether `--cache-dir` was given.
    pub fn names_folder(&self) -> bool {
        self.place.cache_dir.is_some()
    }

    /// `None` if the cache is off.
    pub fn options(&self) -> Option<DiskOptions> {
        (!self.no_disk_cache).then(|| DiskOptions {
            folder: self.place.folder(),
            max_bytes: self.cache_size.0,
            max_age: self.cache_age.into(),
        })
    }

    /// The line that tells the user where states go, unless the cache is off.
    pub fn start_up_line(&self) -> Option<String> {
        let (folder, size, age) = (self.options()?.folder, self.cache_size, self.cache_age);
        let limits = format!("at most {size}, unused for at most {age}");
        Some(format!("disk cache: {} ({limits}; --no-disk-cache turns it off)", folder.display()))
    }
}

#[derive(Args)]
pub struct Command {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    place: Place,
}

#[derive(Subcommand)]
enum Action {
    /// Show the saved states of each model (the default)
    List,
    /// Remove every saved state and GPU kernel. Sessions and models stay
    Clear,
}

pub fn main(command: &Command) -> Result<()> {
    let folder = command.place.folder();
    let (contents, verb) = match command.action {
        Some(Action::Clear) => (disk::clear(&folder)?, "removed from"),
        Some(Action::List) | None => {
            let contents = disk::list(&folder)?;
            if !contents.models.is_empty() {
                let mut rows = vec![row!["states", "longest", "size", "last used", "model"]];
                rows.extend(contents.models.iter().map(describe));
                terminal::print_table(&rows)?;
            }
            (contents, "in")
        }
    };
    let states: usize = contents.models.iter().map(|model| model.states).sum();
    let (noun, size) = (if states == 1 { "state" } else { "states" }, ByteSize(contents.bytes));
    let kernels = match contents.kernel_bytes {
        0 => String::new(),
        bytes => format!(" and GPU kernels ({})", ByteSize(bytes)),
    };
    Ok(writeln!(io::stdout(), "{states} {noun} ({size}){kernels} {verb} {}", folder.display())?)
}

fn describe(model: &CachedModel) -> Vec<String> {
    let seconds = model.used.elapsed().unwrap_or_default().as_secs();
    let unit = [24 * 3600, 3600, 60].into_iter().find(|&unit| unit <= seconds).unwrap_or(1);
    row![
        model.states,
        format!("{} tokens", model.longest),
        ByteSize(model.bytes),
        format!("{} ago", humantime::format_duration(Duration::from_secs(seconds / unit * unit))),
        model.path.as_deref().unwrap_or("unknown"),
    ]
}
