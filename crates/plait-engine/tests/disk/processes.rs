//! Other processes, which are this test program run again.

use std::{
    env,
    io::{self, BufRead, BufReader, Read},
    process::{Child, Command, Stdio},
    thread,
};

use super::*;

const FOLDER: &str = "PLAIT_TEST_CACHE";

/// Runs the current test in a child, after some shell commands.
fn spawn(cache: &Cache, prelude: &str) -> Child {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{prelude} exec \"$@\""), "sh"]).arg(env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
    command.env(FOLDER, &cache.options.folder).stdin(Stdio::piped()).stdout(Stdio::piped());
    command.spawn().unwrap()
}

/// In a child, its parent's cache.
fn inherited() -> Option<Cache> {
    let (folder, mut cache) = (env::var_os(FOLDER)?, Cache::new());
    fs::remove_dir(cache.scratch.path()).unwrap();
    cache.options.folder = folder.into();
    Some(cache)
}

#[test]
fn a_save_is_respected_while_its_process_lives_and_cleaned_up_once_it_is_killed() {
    let (model, text) = (model("qwen3_5"), tokens(100, 0));
    if let Some(cache) = inherited() {
        let mut run = cache.start(&model);
        run.store(&text[..40]);
        run.queue(&text[..80]);
        // This hands the writer its job, which then waits for pieces that never come.
        run.disk.pump(&mut *run.program);
        let is_started = |path: &&PathBuf| !name_of(path).starts_with("label");
        while cache.files("partial").iter().filter(is_started).count() < 2 {
            thread::yield_now();
        }
        println!("\nsaving");
        io::stdin().read_exact(&mut [0]).unwrap();
    }
    let mut cache = Cache::new();
    let mut early = cache.start(&model);
    let mut child = spawn(&cache, "");
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap() == "saving"));
    assert_eq!(early.reused(&text), 40);

    // Even with no room to spare, the child's files and the logs that they build on stay.
    let pinned = [cache.files("partial"), cache.files("logs")].concat();
    cache.options.max_bytes = cache.bytes("");
    early.store(&tokens(50, 1));
    cache.start(&model).store(&tokens(500, 2));
    assert!(pinned.iter().all(|path| path.exists()));
    assert!(cache.bytes("") <= cache.options.max_bytes);

    child.kill().unwrap();
    child.wait().unwrap();
    early.store(&text[..80]);
    assert_eq!((cache.files("partial").len(), early.reused(&text)), (0, 80));
    early.is_clean();
}

#[test]
fn a_write_that_the_system_refuses_costs_a_notice() {
    let (model, text) = (model("llama"), tokens(1000, 0));
    if let Some(cache) = inherited() {
        let mut run = cache.start(&model);
        run.store(&text[..999]);
        run.notices("could not save the state of 999 tokens");
        run.store(&text[..5]);
        return run.is_clean();
    }
    let cache = Cache::new();
    assert!(spawn(&cache, "ulimit -f 64;").wait_with_output().unwrap().status.success());
    assert_eq!((cache.files("partial").len(), cache.start(&model).reused(&text)), (0, 5));
}
