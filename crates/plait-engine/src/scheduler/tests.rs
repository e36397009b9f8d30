//! A device whose free memory is in pieces.

use std::path::Path;

use plait_plan::{Error, Memory, Program, Result, Span, StageTimes, State, StateLayout};

use crate::{Device, Engine, Event, Model, Options, Request, Setup};

/// Refuses a step while state takes more than some bytes, well within the engine's budget.
struct Crowded(Box<dyn Program>, usize);

impl Program for Crowded {
    fn step(&mut self, spans: &mut [Span]) -> Result<()> {
        match self.0.storage().1.used_bytes() {
            used if used > self.1 => Err(Error::NoRoom { bytes: 1, reserved: used, free: 0 }),
            _ => self.0.step(spans),
        }
    }

    fn storage(&mut self) -> (&StateLayout, &mut dyn Memory) {
        self.0.storage()
    }

    fn compute(&mut self, spans: &[Span]) -> Result<()> {
        self.0.compute(spans)
    }

    fn replay(&mut self, state: &mut State, span: usize, path: &[usize]) -> Result<()> {
        self.0.replay(state, span, path)
    }

    fn compute_head(&mut self, chain: &Span) -> Result<&[f32]> {
        self.0.compute_head(chain)
    }

    fn output(&self, index: usize) -> &[f32] {
        self.0.output(index)
    }

    fn take_times(&mut self) -> StageTimes {
        self.0.take_times()
    }
}

#[test]
fn checkpoints_give_way_when_the_device_finds_no_room() {
    let model =
        Model::open(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/qwen3_5")).unwrap();
    let options =
        Options { device: Device::Cpu, threads: Some(1), context: Some(100), ..Options::default() };
    let setup = Setup::new(&model, &options).unwrap();
    let program = plait_cpu::compile(&setup.plan, &setup.settings, &setup.cpu).unwrap();
    let room = 2 * setup.state_bytes(100);
    let (mut engine, mut finished) = (Engine::new(setup).unwrap(), 0);
    engine.program = Box::new(Crowded(program, room));
    for first in 0..20 {
        let request = Request::new(Vec::from_iter(first..first + 40));
        engine.submit(Request { max_tokens: Some(3), ..request }).unwrap();
        while engine.step(|_, event| finished += usize::from(matches!(event, Event::Finished(..))))
        {
        }
    }
    assert_eq!(finished, 20);
}
