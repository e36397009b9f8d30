//! Choosing among GPUs and fitting models to them, with GPUs that only pretend.

use std::{
    path::Path,
    sync::{Arc, atomic::Ordering},
};

use super::*;
use crate::{
    Engine, Survey,
    device::pretend::{Pretend, ROW_BYTES, gpu},
};

const PLENTY: usize = 1 << 30;

fn model(name: &str) -> Model {
    Model::open(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures").join(name)).unwrap()
}

fn options(device: Device) -> Options {
    Options { device, threads: Some(1), context: Some(100), ..Options::default() }
}

fn on(gpus: &[Gpu], model: &Model, options: &Options) -> Result<Setup> {
    let survey = Survey { gpus: gpus.into(), notes: vec!["install a driver".into()] };
    let surveys = [survey.ranked(options.device == Device::Auto)].into_iter();
    let setup = Setup::wanted(model, options)?.place(options, surveys)?;
    setup.check_memory().map(|()| setup)
}

fn sound(free: usize) -> [Gpu; 1] {
    [gpu("sound", free, Pretend::default())]
}

#[test]
fn auto_takes_cuda_then_discrete_then_integrated_and_never_software() {
    let named = |name| gpu(name, PLENTY, Pretend::default());
    let gpus = [
        Gpu { is_software: true, shares_memory: true, ..named("software") },
        Gpu { shares_memory: true, total_bytes: 9 * PLENTY, ..named("integrated") },
        Gpu { total_bytes: 2 * PLENTY, ..named("discrete") },
        Gpu { device: Device::Cuda, ..named("cuda") },
    ];
    let chosen = |count: usize, device| {
        let setup = on(&gpus[..count], &model("llama"), &options(device)).unwrap();
        setup.gpu().map_or("cpu".into(), |gpu| gpu.name.clone())
    };
    let names = [1, 2, 3, 4].map(|count| chosen(count, Device::Auto));
    assert_eq!(names, ["cpu", "integrated", "discrete", "cuda"]);
    assert_eq!(chosen(1, Device::Vulkan), "software");
    let missing = on(&[], &model("llama"), &options(Device::Cuda)).unwrap_err().to_string();
    assert!(missing.contains("no cuda") && missing.contains("install a driver"), "{missing}");
}

#[test]
fn a_gpu_that_disagrees_with_the_cpu_is_not_used() {
    let faulty = gpu("faulty", 2 * PLENTY, Pretend { is_faulty: true, ..Pretend::default() });
    let (gpus, model) = ([faulty, sound(PLENTY)[0].clone()], model("llama"));
    let setup = on(&gpus, &model, &options(Device::Auto)).unwrap();
    assert_eq!(setup.gpu().unwrap().name, "sound");
    assert!(setup.notes()[0].contains("attention in prefill differs"), "{:?}", setup.notes());
    assert!(on(&gpus[..1], &model, &options(Device::Auto)).unwrap().gpu().is_none());
    assert!(matches!(on(&gpus, &model, &options(Device::Vulkan)), Err(Error::UnsoundGpu { .. })));
}

#[test]
fn a_gpu_is_tried_once_for_each_driver_and_the_cache_remembers() {
    let (folder, backend) = (tempfile::tempdir().unwrap(), Arc::new(Pretend::default()));
    let options = Options { kernel_cache: Some(folder.path().into()), ..options(Device::Auto) };
    let trials = ["1.0", "1.0", "1.1"].map(|driver| {
        let gpu = Gpu { driver: driver.into(), ..gpu("new", PLENTY, Arc::clone(&backend)) };
        on(&[gpu], &model("llama"), &options).unwrap();
        backend.compiled.load(Ordering::Relaxed)
    });
    assert_eq!(trials, [1, 1, 2]);
    let kernels = crate::disk::kernel_folder(folder.path()).unwrap();
    assert_eq!(kernels.read_dir().unwrap().count(), 2);
    assert!(crate::disk::clear(folder.path()).unwrap().kernel_bytes > 0 && !kernels.exists());
}

#[test]
fn tables_and_experts_leave_a_small_gpu_before_layers() {
    let (model, options) = (model("qwen3_5_moe"), options(Device::Vulkan));
    let mut splits = Vec::new();
    let mut free = 2 * on(&sound(PLENTY), &model, &options).unwrap().total_bytes();
    let error = loop {
        match on(&sound(free), &model, &options) {
            Ok(setup) => {
                assert!(setup.taken_bytes() <= free);
                assert_eq!(setup.hosted_bytes() > 0, setup.hosted().is_some());
                splits.push(setup.hosted().unwrap_or_default());
            }
            Err(error) => break error,
        }
        free -= free / 100;
    };
    splits.dedup();
    let experts = "the embeddings, the experts of 2 of 2 layers";
    let expected = [
        "",
        "the embeddings",
        "the embeddings, the experts of 1 of 2 layers",
        experts,
        &format!("{experts}, the matrices of 1 of 2 layers"),
        &format!("{experts}, the matrices of 2 of 2 layers"),
        &format!("{experts}, the matrices of 2 of 2 layers, the output head"),
    ];
    assert_eq!(splits, expected);
    assert!(matches!(error, Error::TooLargeForGpu { available, .. } if available == free));
    let auto = on(&sound(free), &model, &Options { device: Device::Auto, ..options }).unwrap();
    assert!(auto.gpu().is_none() && auto.notes()[0].contains("does not fit"));
}

#[test]
fn hosted_experts_stream_if_main_memory_is_short() {
    let (model, options) = (model("qwen3_5_moe"), options(Device::Vulkan));
    let whole = on(&sound(PLENTY), &model, &options).unwrap();
    let gpu_memory = Some(whole.total_bytes() - whole.weight_bytes() / 2);
    let options = Options { gpu_memory, ..options };
    let resident = on(&sound(PLENTY), &model, &options).unwrap();
    let within = |memory| on(&sound(PLENTY), &model, &Options { memory, ..options.clone() });
    assert!(!resident.streams_experts());
    assert!(within(Some(resident.hosted_bytes() - 1)).unwrap().streams_experts());
    assert!(matches!(within(Some(1)), Err(Error::TooLargeForBoth { .. })));
    Engine::new(resident).unwrap();
}

#[test]
fn steps_and_the_context_shrink_before_matrices_leave() {
    let model = model("qwen3");
    let options = Options { context: Some(4096), ..options(Device::Vulkan) };
    let whole = on(&sound(PLENTY), &model, &options).unwrap();
    let free = (whole.total_bytes() - 1024 * ROW_BYTES).div_ceil(19) * 20;
    let tight = on(&sound(free), &model, &options).unwrap();
    assert_eq!([whole.step_rows(), tight.step_rows()], [2048, 1024]);
    assert_eq!(tight.hosted(), None);

    let state_limit = Some(whole.state_bytes(2000));
    let limited = [gpu("sound", PLENTY, Pretend { state_limit, ..Pretend::default() })];
    assert!(matches!(on(&limited, &model, &options), Err(Error::StateLimit { .. })));
    let fitted = on(&limited, &model, &Options { context: None, ..options }).unwrap();
    assert!((1800..2000).contains(&fitted.context()), "{}", fitted.context());
    assert_eq!((Some(fitted.state_budget()), fitted.hosted()), (state_limit, None));
}

#[test]
fn a_second_model_gets_what_the_first_leaves() {
    let (model, options) = (model("qwen3"), options(Device::Auto));
    let options = Options { memory: Some(PLENTY / 4), ..options };
    for shares_memory in [false, true] {
        let gpus = [Gpu { shares_memory, ..sound(PLENTY)[0].clone() }];
        let first = on(&gpus, &model, &options).unwrap();
        let second = on(&gpus, &model, &options.clone().beside(&first)).unwrap();
        let all = if shares_memory { PLENTY / 4 } else { PLENTY };
        assert_eq!(first.state_budget(), (all - first.weight_bytes()) / 2);
        assert_eq!(first.taken_bytes() + second.available_bytes(), all);
    }
}
