//! The loop of an embedding model, which has one rank and draws no tokens.

mod pool;
mod queue;

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, TryRecvError};

use exo_models::{Cache, Model, Pooling, Step, ffi};
use exo_types::generation::{
    Embedding, ErrorKind, Finish, FinishReason, GenerationError, GenerationEvent, Stats, Usage,
};
use exo_types::runner::RequestId;
use mlx_rs::Array;

use self::pool::Pool;
use self::queue::{Piece, Queue};
use crate::leader::Input;
use crate::memory::{Capacity, longest, peak_bytes, usable};
use crate::replier::Sink;
use crate::runner::Pulse;
use crate::scheduler::MAX_WAITING;
use crate::{Error, Result};

/// One request, tokenized.
pub(crate) struct Batch {
    pub(crate) id: RequestId,
    pub(crate) inputs: Vec<Vec<u32>>,
    /// How many of their vectors the client already has.
    pub(crate) done: usize,
    pub(crate) dimensions: usize,
    pub(crate) sink: Sink,
}

struct Client {
    sink: Sink,
    dimensions: usize,
    inputs: usize,
    prompt_tokens: u32,
}

pub(crate) struct Embedder {
    model: Model,
    pooling: Pooling,
    inbox: Receiver<Input>,
    pulse: Pulse,
    queue: Queue,
    clients: HashMap<RequestId, Client>,
    /// Of the one input that is taking several steps.
    unfinished: Option<(Cache, Pool)>,
    /// The longest input that the model and the memory allow.
    pub(crate) context: usize,
}

impl Embedder {
    pub(crate) fn new(
        model: Model,
        pooling: Pooling,
        capacity: &Capacity,
        inbox: Receiver<Input>,
        pulse: Pulse,
    ) -> Result<Self> {
        let info = model.info();
        let fits = |tokens| capacity.costs.bytes(tokens) <= capacity.bytes;
        let context = usable(longest(info.context_length, fits), info.context_length)?;
        let queue = Queue::new(capacity.chunk, !info.is_encoder);
        let clients = HashMap::new();
        Ok(Self { model, pooling, inbox, pulse, queue, clients, unfinished: None, context })
    }

    /// Runs a tiny input, so that faults show now and kernels are built.
    pub(crate) fn warm_up(&mut self) -> Result<()> {
        self.queue.push(RequestId::MAX, vec![vec![0]], 0);
        self.step()
    }

    /// Serves until told to stop. On any other error, every open request is told why.
    pub(crate) fn serve(mut self) -> Result<()> {
        let error = loop {
            if let Err(error) = self.turn() {
                break error;
            }
        };
        // A runner's node resumes its requests elsewhere, which a failure sent here would prevent.
        for (_, mut client) in self.clients.drain().filter(|_| !self.pulse.is_watched()) {
            client.fail(ErrorKind::Internal, error.to_string());
        }
        if matches!(error, Error::Stopped) { Ok(()) } else { Err(error) }
    }

    fn turn(&mut self) -> Result<()> {
        let input = match self.inbox.try_recv() {
            Ok(input) => input,
            Err(TryRecvError::Empty) if !self.queue.is_empty() => return self.step(),
            Err(_) => {
                self.unfinished = None;
                self.pulse.rest();
                self.inbox.recv().map_err(|_| Error::Stopped)?
            }
        };
        match input {
            Input::Embed(batch) => self.admit(*batch),
            Input::Cancel(id) => self.end(id),
            Input::Stop => return Err(Error::Stopped),
            Input::Admit(_) | Input::Frame(..) | Input::Packet(_) | Input::Logits(..) => {}
        }
        Ok(())
    }

    fn admit(&mut self, Batch { id, inputs, done, dimensions, sink }: Batch) {
        let prompt_tokens = inputs.iter().map(Vec::len).sum::<usize>() as u32;
        let mut client = Client { sink, dimensions, inputs: inputs.len(), prompt_tokens };
        if self.clients.len() >= MAX_WAITING {
            let message = format!("this model already has {MAX_WAITING} requests; try again later");
            return client.fail(ErrorKind::Overloaded, message);
        }
        if (client.sink)(GenerationEvent::Started { prompt_tokens }).is_break() {
            return;
        }
        if done >= inputs.len() {
            return client.finish();
        }
        self.clients.insert(id, client);
        self.queue.push(id, inputs, done);
    }

    fn step(&mut self) -> Result<()> {
        self.pulse.expect();
        let pieces = self.queue.next_step();
        let tokens: Vec<u32> = pieces.iter().flat_map(|piece| &piece.tokens).copied().collect();
        let mut states: Vec<_> = pieces.iter().map(|piece| self.state_for(piece)).collect();
        let mut step = Step::new(Array::from_slice(&tokens, &[ffi::dim(tokens.len())]));
        for ((cache, _), piece) in states.iter_mut().zip(&pieces) {
            step.push(cache, piece.tokens.len());
        }
        let hidden = self.model.forward(&self.model.embed(&step)?, &mut step)?;
        let hidden = ffi::to_floats(&self.model.last_hidden_state(hidden)?)?;
        let mut rows = hidden.chunks_exact(hidden.len() / tokens.len());
        for ((cache, mut pool), piece) in states.into_iter().zip(pieces) {
            rows.by_ref().take(piece.tokens.len()).for_each(|row| pool.add(row));
            match piece.is_last {
                true => self.deliver(&piece, pool),
                false => self.unfinished = Some((cache, pool)),
            }
        }
        self.pulse.progress();
        Ok(())
    }

    fn state_for(&mut self, piece: &Piece) -> (Cache, Pool) {
        let earlier = self.unfinished.take_if(|_| !piece.is_first);
        earlier.unwrap_or_else(|| (Cache::default(), Pool::new(self.pooling)))
    }

    fn deliver(&mut self, piece: &Piece, pool: Pool) {
        let Some(client) = self.clients.get_mut(&piece.id) else { return };
        let Some(values) = pool.unit_vector(client.dimensions) else {
            let message = "the model's output is not a number; its weights may be corrupt";
            client.fail(ErrorKind::Internal, message.into());
            return self.end(piece.id);
        };
        let embedding = Embedding { index: piece.index as u32, values };
        if (client.sink)(GenerationEvent::Embedding(embedding)).is_break() {
            self.end(piece.id);
        } else if piece.index + 1 == client.inputs {
            client.finish();
            self.end(piece.id);
        }
    }

    fn end(&mut self, id: RequestId) {
        self.clients.remove(&id);
        self.queue.remove(id);
    }
}

impl Client {
    fn finish(&mut self) {
        let _over = (self.sink)(GenerationEvent::Finished(Finish {
            reason: FinishReason::Stop,
            stop_sequence: None,
            tool_calls: Vec::new(),
            usage: Usage { prompt_tokens: self.prompt_tokens, ..Usage::default() },
            stats: Stats { peak_memory_bytes: peak_bytes(), ..Stats::default() },
        }));
    }

    fn fail(&mut self, kind: ErrorKind, message: String) {
        let _over = (self.sink)(GenerationEvent::Failed(GenerationError::new(kind, message)));
    }
}
