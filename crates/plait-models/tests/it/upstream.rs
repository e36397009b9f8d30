use super::*;

fn check_all(folder: &Path) {
    let check = |path: PathBuf| {
        let (tokens, expected) = expected(&path);
        let error = load(&path)
            .map(|model| distance(&logits(&model.plan, CacheFormat::F32, &tokens, 13), &expected));
        println!("{}: {error:?}", path.display());
        (!error.is_ok_and(|error| error < 1e-3)).then_some(path)
    };
    let failed: Vec<_> = entries(folder).into_iter().filter_map(check).collect();
    assert!(failed.is_empty(), "{failed:?}");
}

#[test]
fn fixtures_give_upstream_logits() {
    check_all(&fixtures());
}

#[test]
#[ignore = "needs PLAIT_REFERENCE"]
fn reference_checkpoints_give_upstream_logits() {
    check_all(&reference().join("checkpoints"));
}
