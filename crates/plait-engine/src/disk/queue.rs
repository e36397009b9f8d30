//! States that wait to be saved, and their way to the writer in pieces.

use std::{
    collections::VecDeque,
    io,
    sync::{
        Arc,
        mpsc::{self, Receiver, Sender, TryRecvError},
    },
    time::Instant,
};

use plait_plan::{Block, Program, State};

/// The most that is copied at once, which takes about a millisecond.
pub const PIECE_BYTES: usize = 4 << 20;

/// What goes into one file.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Logs { since: usize },
    Registers,
}

/// The writer's end of a save. Dropping it tells the other end that the save is over.
pub struct Job {
    pub tokens: Arc<[u32]>,
    requests: Sender<(Part, Vec<u8>)>,
    pieces: Receiver<io::Result<Vec<u8>>>,
}

impl Job {
    /// Hands the `bytes` of a part to `write`. One piece is copied while another is written.
    pub fn fetch(
        &self,
        part: Part,
        bytes: usize,
        mut write: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let pieces = bytes.div_ceil(PIECE_BYTES);
        // If the other end is gone, the next wait says so.
        let ask = |buffer| drop(self.requests.send((part, buffer)));
        (0..pieces.min(2)).for_each(|_| ask(Vec::with_capacity(bytes.min(PIECE_BYTES))));
        for index in 0..pieces {
            let mut piece = self.pieces.recv().map_err(|_| io::ErrorKind::Interrupted)??;
            write(&piece)?;
            if index + 2 < pieces {
                piece.clear();
                ask(piece);
            }
        }
        Ok(())
    }
}

/// The end that holds the state.
pub struct Queued {
    pub tokens: Arc<[u32]>,
    pub state: State,
    pub since: Instant,
    /// Until it is sent to the writer.
    pub job: Option<Job>,
    requests: Receiver<(Part, Vec<u8>)>,
    pieces: Sender<io::Result<Vec<u8>>>,
    part: Option<Part>,
    /// What is left of `part`.
    blocks: VecDeque<Block>,
}

impl Queued {
    pub fn new(tokens: &[u32], state: State) -> Self {
        let ((ask, requests), (pieces, answers)) = (mpsc::channel(), mpsc::channel());
        let tokens = Arc::from(tokens);
        let job = Some(Job { tokens: Arc::clone(&tokens), requests: ask, pieces: answers });
        let (since, blocks) = (Instant::now(), VecDeque::new());
        Self { tokens, state, since, job, requests, pieces, part: None, blocks }
    }

    /// Copies a piece if the writer wants one, or once it does if `wait`. False when it is done.
    pub fn serve(&mut self, wait: bool, program: &mut dyn Program) -> bool {
        let request =
            if wait { self.requests.recv().map_err(Into::into) } else { self.requests.try_recv() };
        let (part, mut piece) = match request {
            Ok(request) => request,
            Err(error) => return error == TryRecvError::Empty,
        };
        let (layout, memory) = program.storage();
        if self.part.replace(part) != Some(part) {
            self.blocks = match part {
                Part::Logs { since } => self.state.logged_since(since, layout).collect(),
                Part::Registers => [self.state.registers()].into(),
            };
        }
        while piece.len() < PIECE_BYTES
            && let Some(block) = self.blocks.pop_front()
        {
            let taken = block.bytes.min(PIECE_BYTES - piece.len());
            if let Err(error) = memory.read(block.part(0..taken), &mut piece) {
                // The writer gives up the file, and says why.
                return self.pieces.send(Err(io::Error::other(error))).is_ok();
            }
            if taken < block.bytes {
                self.blocks.push_front(block.part(taken..block.bytes));
            }
        }
        self.pieces.send(Ok(piece)).is_ok()
    }
}
