//! Other people, and other files.

use std::os::unix::fs::{PermissionsExt, symlink};

use super::*;

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o7777
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

#[test]
fn states_are_private_even_in_a_shared_folder() {
    let (cache, model) = (Cache::new(), model("qwen3_5"));
    let folder = &cache.options.folder;
    cache.start(&model).store(&tokens(10, 0));
    assert_eq!([mode(folder), mode(&cache.inner())], [0o700; 2]);

    set_mode(folder, 0o1777);
    set_mode(&cache.inner(), 0o755);
    cache.start(&model).store(&tokens(10, 1));
    assert_eq!([mode(folder), mode(&cache.inner())], [0o1777, 0o700]);
    assert_eq!(folder.read_dir().unwrap().count(), 1);
    assert!(cache.files("").iter().all(|path| mode(path) == 0o600));
}

#[test]
fn clearing_and_eviction_leave_what_plait_did_not_write() {
    let (mut cache, model, text) = (Cache::new(), model("qwen3_5"), tokens(20, 0));
    cache.start(&model).store(&text[..10]);
    let [logs, registers] = ["logs", "registers"].map(|kind| cache.files(kind).remove(0));
    let (name, inner) = (name_of(&logs), cache.inner());
    let look_alikes = [
        format!("{name}.bak"),
        name.replace(".plait", ".partial"),
        name.replace("-a-", "-b-"),
        "logs-1-2-0-0-3-4-0123456789abcdef.plait".into(),
        "notes.txt".into(),
    ];
    let mut theirs = look_alikes.map(|name| inner.join(name)).to_vec();
    fs::create_dir(inner.join("backup")).unwrap();
    theirs.extend([inner.join("backup").join(name), cache.options.folder.join(name)]);
    for path in &theirs {
        fs::copy(&logs, path).unwrap();
    }
    let target = cache.scratch.path().join("moved");
    fs::rename(&registers, &target).unwrap();
    symlink(&target, &registers).unwrap();
    theirs.extend([target, registers]);

    assert_eq!(cache.start(&model).reused(&text), 0);
    cache.start(&model).store(&tokens(10, 1));
    assert_eq!(disk::clear(&cache.options.folder).unwrap().models[0].states, 1);
    assert_eq!(disk::list(&cache.options.folder).unwrap().bytes, 0);
    cache.start(&model).store(&tokens(10, 1));
    cache.options.max_bytes = 0;
    cache.start(&model).store(&text);
    assert_eq!(disk::list(&cache.options.folder).unwrap().bytes, 0);
    assert!(theirs.iter().all(|path| path.is_file()), "{theirs:?}");
}

#[test]
fn a_link_in_place_of_the_private_folder_is_refused() {
    let (cache, model) = (Cache::new(), model("llama"));
    cache.start(&model).store(&tokens(10, 0));
    let (inner, moved) = (cache.inner(), cache.scratch.path().join("moved"));
    fs::rename(&inner, &moved).unwrap();
    symlink(&moved, &inner).unwrap();
    let opened = Disk::open(&cache.options, &model, &Setup::new(&model, &options()).unwrap());
    for error in [opened.err(), disk::clear(&cache.options.folder).err()] {
        assert!(error.unwrap().to_string().contains("is a link or a file"));
    }
    assert_eq!(cache.files("logs").len(), 1);
}
