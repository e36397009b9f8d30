//! States are shared exactly when their bits would be the same.

use std::{
    io::{Seek, SeekFrom, Write},
    thread,
};

use plait_engine::{CacheFormat, Format, Instructions};

use super::*;

/// Flips a bit of a weight in the middle of a file, and leaves its size and time as they were.
fn change_one_weight(path: &Path) {
    let (bytes, time) = (fs::read(path).unwrap(), path.metadata().unwrap().modified().unwrap());
    let (at, mut file) = (bytes.len() / 64 * 48, File::options().write(true).open(path).unwrap());
    file.seek(SeekFrom::Start(at as u64)).unwrap();
    file.write_all(&[bytes[at] ^ 1]).unwrap();
    file.set_modified(time).unwrap();
}

fn start(cache: &Cache, path: &Path) -> Run {
    cache.start(&Model::open(path).unwrap())
}

#[test]
fn whatever_changes_bits_has_states_of_its_own() {
    let (cache, text) = (Cache::new(), tokens(20, 0));
    let random = |recipe: &str| Model::random(fixtures().join("qwen3_5"), recipe.parse().unwrap());
    let models = [
        model("qwen3_5").quantize(Format::Q8_0),
        model("qwen3_5").quantize(Format::Q4_0),
        random("bf16"),
        random("f32"),
        random("q8_0"),
        Ok(model("qwen3_5.gguf")),
    ];
    let mut choices = vec![
        Options { exact: true, ..options() },
        Options { cache: Some(CacheFormat::F32), ..options() },
        Options { cache: Some(CacheFormat::Q8), ..options() },
    ];
    let sets = Instructions::available().into_iter();
    choices.extend(sets.map(|set| Options { instructions: Some(set), ..options() }));
    let cases = models.into_iter().map(|model| (model.unwrap(), options()));
    for (model, options) in cases.chain(choices.into_iter().map(|one| (model("qwen3_5"), one))) {
        let mut run = Run::new(&cache.options, &model, &options);
        assert_eq!(run.disk.longest(&text), 0, "{options:?}");
        run.store(&text[..19]);
        let same = Options { threads: Some(2), context: Some(99), step_rows: Some(7), ..options };
        assert_eq!(Run::new(&cache.options, &model, &same).reused(&text), 19);
    }
}

#[test]
fn a_copy_shares_states_until_one_weight_or_setting_differs() {
    let (cache, text) = (Cache::new(), tokens(20, 0));
    for (fixture, file) in
        [("llama", "/model.safetensors"), ("rwkv7", "/model.pth"), ("llama.gguf", "")]
    {
        cache.start(&model(fixture)).store(&text[..19]);
        let copy = cache.copy(fixture, fixture);
        assert_eq!(start(&cache, &copy).reused(&text), 19);
        change_one_weight(Path::new(&format!("{}{file}", copy.display())));
        assert_eq!(start(&cache, &copy).reused(&text), 0);
    }
    let copy = cache.copy("llama", "other settings");
    let config = fs::read_to_string(copy.join("config.json")).unwrap();
    let changed = config.replace("\"rms_norm_eps\": ", "\"rms_norm_eps\": 1");
    fs::write(copy.join("config.json"), changed).unwrap();
    assert_eq!(start(&cache, &copy).reused(&text), 0);
}

#[test]
fn a_head_counts_even_from_a_file_of_its_own() {
    const HEADS: &str = "../crates/plait-models/tests/heads";
    let (cache, text) = (Cache::new(), tokens(20, 0));
    let plain = || model(&format!("{HEADS}/deepseek_v4.gguf"));
    let [head, other] = ["a.gguf", "b.gguf"]
        .map(|name| cache.copy(&format!("{HEADS}/deepseek_v4-head.gguf"), name));
    change_one_weight(&other);
    cache.start(&plain()).store(&text[..19]);
    for (path, reused) in [(&head, 0), (&other, 0), (&head, 19)] {
        let mut run = cache.start(&plain().with_head_from(path).unwrap());
        assert_eq!(run.reused(&text), reused);
        run.store(&text[..19]);
    }
}

#[test]
fn every_shard_counts() {
    let (cache, text) = (Cache::new(), tokens(20, 0));
    let folder = cache.copy("llama", "sharded");
    fs::rename(folder.join("model.safetensors"), folder.join("a.safetensors")).unwrap();
    let index = r#"{"weight_map": {"model.norm.weight": "a.safetensors", "x": "b.safetensors"}}"#;
    fs::write(folder.join("model.safetensors.index.json"), index).unwrap();
    for (weight, reused) in [(1_f32, 0), (2., 0), (1., 19)] {
        let header = r#"{"x":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}"#.as_bytes();
        let shard = [&(header.len() as u64).to_le_bytes(), header, &weight.to_le_bytes()];
        fs::write(folder.join("b.safetensors"), shard.concat()).unwrap();
        let mut run = start(&cache, &folder);
        assert_eq!(run.reused(&text), reused);
        run.store(&text[..19]);
    }
}

#[test]
#[cfg(unix)]
fn a_remembered_hash_is_not_trusted_once_the_file_is_written_to() {
    let (cache, text) = (Cache::new(), tokens(20, 0));
    let path = cache.copy("llama.gguf", "model.gguf");
    // Only a file that has been still for two seconds is remembered, and that time cannot be set.
    thread::sleep(Duration::from_millis(2100));
    let mut run = start(&cache, &path);
    run.store(&text[..10]);
    assert_eq!(cache.files("digest").len(), 1);

    change_one_weight(&path);
    run.store(&text[..19]);
    run.notices("changed while in use");
    run.store(&text[..18]);
    run.is_clean();
    assert_eq!(start(&cache, &path).reused(&text), 0);
    assert_eq!(cache.start(&model("llama.gguf")).reused(&text), 10);
}

#[test]
#[cfg(unix)]
fn a_model_that_is_replaced_while_mapped_keeps_its_own_key() {
    let (cache, text) = (Cache::new(), tokens(20, 0));
    let [path, next] = ["model.gguf", "next.gguf"].map(|name| cache.copy("llama.gguf", name));
    change_one_weight(&next);
    let mapped = Model::open(&path).unwrap();
    fs::rename(next, &path).unwrap();
    cache.start(&mapped).store(&text[..19]);
    assert_eq!(start(&cache, &path).reused(&text), 0);
    assert_eq!(cache.start(&model("llama.gguf")).reused(&text), 19);
}
