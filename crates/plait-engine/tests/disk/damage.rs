//! A bad file costs a notice and some tokens, never a wrong state.

use super::*;

/// Spoils each file of a chain of two states in turn, `rounds` times.
fn survives(name: &str, rounds: usize, mut spoil: impl FnMut(usize, &mut Vec<u8>)) {
    let (cache, text) = (Cache::new(), tokens(8, 0));
    let mut run = cache.start(&model(name));
    run.store(&text[..3]);
    run.store(&text[..7]);
    let last = cache.files("registers").into_iter().filter(|path| name_of(path).contains("-7-"));
    let paths: Vec<_> = cache.files("logs").into_iter().chain(last).collect();
    assert_eq!(paths.len(), 3);
    for path in paths {
        let whole = fs::read(&path).unwrap();
        for round in 0..rounds {
            let mut bytes = whole.clone();
            spoil(round, &mut bytes);
            if bytes != whole {
                fs::write(&path, bytes).unwrap();
                assert!(run.reused(&text) < 7, "round {round} of {}", path.display());
                run.notices("could not load");
                assert!(!path.exists());
                fs::write(&path, &whole).unwrap();
                // A failed file is told from its successor by its time.
                set_modified(&path, SystemTime::now());
            }
        }
        assert_eq!(run.reused(&text), 7);
    }
    run.is_clean();
}

#[test]
fn a_flipped_bit_anywhere_is_caught() {
    let mut random = StdRng::seed_from_u64(0);
    for name in ["qwen3_5", "llama", "rwkv7"] {
        survives(name, 120, |round, bytes| {
            let at = match round {
                0 => 0,
                1..=40 => bytes.len().saturating_sub(round),
                _ => random.random_range(0..bytes.len()),
            };
            bytes[at] ^= 1 << random.random_range(0..8);
        });
    }
}

#[test]
fn a_file_that_is_cut_off_padded_zeroed_or_noise_is_caught() {
    let mut random = StdRng::seed_from_u64(0);
    for name in ["qwen3_5", "llama", "rwkv7"] {
        survives(name, 40, |round, bytes| match round {
            0 => bytes.clear(),
            1 => bytes.truncate(bytes.len() - 1),
            2 => bytes.push(0),
            3 => bytes.fill(0),
            4..20 => bytes.truncate(random.random_range(0..bytes.len())),
            _ => *bytes = (0..random.random_range(0..999)).map(|_| random.random()).collect(),
        });
    }
}

#[test]
fn a_file_of_another_model_or_prompt_under_the_right_name_is_caught() {
    let quantized = model("qwen3_5").quantize(plait_engine::Format::Q8_0).unwrap();
    for (other, seed) in [(quantized, 0), (model("qwen3_5"), 1)] {
        let (cache, elsewhere, text) = (Cache::new(), Cache::new(), tokens(20, 0));
        elsewhere.start(&other).store(&tokens(19, seed));
        let mut run = cache.start(&model("qwen3_5"));
        for kind in ["logs", "registers"] {
            run.store(&text[..19]);
            fs::copy(&elsewhere.files(kind)[0], &cache.files(kind)[0]).unwrap();
            assert_eq!(run.reused(&text), 0);
            run.notices("checksum");
        }
    }
}

#[test]
fn a_damaged_label_or_digest_is_made_again() {
    let (cache, model, text) = (Cache::new(), model("qwen3_5"), tokens(20, 0));
    cache.start(&model).store(&text[..10]);
    for path in [cache.files("label"), cache.files("digest")].concat() {
        fs::write(path, [7; 64]).unwrap();
    }
    let listed = || disk::list(&cache.options.folder).unwrap().models.remove(0).path;
    assert_eq!(listed(), None);
    let mut run = cache.start(&model);
    assert_eq!(run.reused(&text), 10);
    run.store(&text);
    assert!(listed().unwrap().ends_with("qwen3_5"));
}

#[test]
fn a_cache_that_is_cleared_or_deleted_while_in_use_fills_again() {
    let (cache, text) = (Cache::new(), tokens(20, 0));
    let (folder, mut run) = (&cache.options.folder, cache.start(&model("qwen3_5")));
    let removals: [fn(&Path); 2] =
        [|folder| drop(disk::clear(folder).unwrap()), |folder| fs::remove_dir_all(folder).unwrap()];
    for remove in removals {
        run.store(&text[..10]);
        assert_eq!(run.disk.longest(&text), 10);
        remove(folder);
        assert!(run.disk.load(&text[..10], &mut *run.program).is_none());
        run.notices("not there");
        run.store(&text[..15]);
        assert_eq!(run.reused(&text), 15);
        remove(folder);
    }
    run.is_clean();
}
