//! Embeddings and reranking: a model on one rank makes a vector or a score of each input, and
//! samples no tokens.

mod pool;
mod preprocessor;
mod queue;

use std::collections::HashMap;
use std::marker::PhantomData;
use std::ops::ControlFlow;

use exo_models::{Cache, EmbeddingSettings, Model, ModelInfo, Pooling};
use exo_text::{EmbeddingText, PairText};
use exo_types::generation::{
    Embedding, ErrorKind, Finish, FinishReason, GenerationError, GenerationEvent, Stats, Usage,
};
use exo_types::runner::{EngineSettings, RequestId};

use self::pool::{Pool, unit_vector};
use self::preprocessor::{Batch, InputPreprocessor, InputText, Inputs, Output};
use self::queue::{Chunk, Queue};
use crate::budget::BudgetChange;
use crate::error::{Error, Result};
use crate::executor::{self, DraftModel, LoadSpec, MemoryPlan};
use crate::output::EventSink;
use crate::progress::ProgressMeter;
use crate::protocol::{longest_context, usable_context};
use crate::ring::Ring;
use crate::service::{Activity, EventLoop, MAX_WAITING, Service};

pub(crate) type Embedder = Pooler<EmbeddingText>;
pub(crate) type Reranker = Pooler<PairText>;

pub(crate) struct PoolerWeights<T> {
    model: Model,
    text: T,
    memory: MemoryPlan,
}

pub(crate) struct Pooler<T> {
    model: Model,
    pooling: Pooling,
    queue: Queue,
    replies: HashMap<RequestId, OpenReply>,
    /// Of the one input that is taking several steps.
    unfinished: Option<(Cache, Pool)>,
    progress: ProgressMeter,
    memory: MemoryPlan,
    /// The longest input that the memory allows.
    context_length: usize,
    text: PhantomData<T>,
}

struct OpenReply {
    sink: EventSink,
    output: Output,
    /// See [`Inputs::second_texts`].
    second_texts: Vec<usize>,
    num_inputs: usize,
    prompt_tokens: u32,
    longest_input: usize,
}

impl<T: InputText> Service for Pooler<T> {
    const MODEL_KIND: &'static str = T::TASK.model_kind();

    type Loaded = PoolerWeights<T>;
    type Command = Batch;
    type Preprocessor = InputPreprocessor<T>;

    fn load(spec: LoadSpec<'_>) -> Result<(PoolerWeights<T>, ModelInfo)> {
        if matches!(spec.draft_model, DraftModel::Required(_)) {
            return Err(Error::Draft(format!("{} takes no draft model", Self::MODEL_KIND)));
        }
        let (model, text) = spec.model_and_tokenizer(|folder| {
            let settings = Model::embedding_settings(folder)?;
            T::load(folder, &settings.unwrap_or(EmbeddingSettings::new(Pooling::Last)))
        })?;
        let info = model.info().clone();
        let memory = MemoryPlan::new(&spec, &info, None);
        memory.reclaim()?;
        Ok((PoolerWeights { model, text, memory }, info))
    }

    fn start(
        PoolerWeights { model, text, memory }: PoolerWeights<T>,
        ring: Option<Ring>,
        _: &EngineSettings,
        event_loop: &EventLoop<Self>,
    ) -> Result<(Self, InputPreprocessor<T>)> {
        if ring.is_some() {
            let reason = format!("{} runs on one node", Self::MODEL_KIND);
            return Err(exo_models::Error::Split(reason).into());
        }
        let info = model.info();
        let capacity = memory.allocate().capacity;
        let queue = Queue::new(capacity.prefill_chunk, !info.is_encoder);
        let context_length = usable_context(&[capacity], memory.context_limit)?;
        let preprocessor = InputPreprocessor::new(text, info, memory.context_limit, context_length);
        let pooling = info.embeds.as_ref().expect("this service is for models that pool").pooling;
        let pooler = Self {
            model,
            pooling,
            queue,
            replies: HashMap::new(),
            unfinished: None,
            progress: event_loop.progress.clone(),
            memory,
            context_length,
            text: PhantomData,
        };
        Ok((pooler, preprocessor))
    }

    fn warm_up(&mut self, event_loop: &EventLoop<Self>) -> Result<()> {
        self.queue.push(RequestId::MAX, vec![vec![0]], 0);
        event_loop.run_until_idle(self)
    }

    fn handle(&mut self, Batch { id, inputs, num_done, sink }: Batch) -> Result<()> {
        let Inputs { tokens: inputs, second_texts, output } = inputs;
        let prompt_tokens = inputs.iter().map(Vec::len).sum::<usize>() as u32;
        let longest_input = inputs.iter().map(Vec::len).max().unwrap_or(0);
        let num_inputs = inputs.len();
        let mut reply =
            OpenReply { sink, output, second_texts, num_inputs, prompt_tokens, longest_input };
        if self.replies.len() >= MAX_WAITING {
            let message = format!("this model already has {MAX_WAITING} requests; try again later");
            reply.fail(GenerationError::new(ErrorKind::Overloaded, message));
        } else if longest_input > self.context_length {
            reply.fail_for_memory(self.context_length);
        } else if reply.start(num_done).is_continue() {
            self.replies.insert(id, reply);
            self.queue.push(id, inputs, num_done);
        }
        Ok(())
    }

    fn model(&self) -> Option<&Model> {
        Some(&self.model)
    }

    fn set_budget(&mut self, mut change: BudgetChange) -> Result<()> {
        self.memory.budget = change.bytes;
        let capacity = self.memory.allocate().capacity;
        self.queue.set_max_rows(capacity.prefill_chunk);
        let context_length = longest_context(&[capacity], self.memory.context_limit);
        self.context_length = context_length;
        let too_long = self.replies.extract_if(|_, reply| reply.longest_input > context_length);
        for (id, mut reply) in too_long {
            reply.fail_for_memory(context_length);
            self.queue.remove(id);
        }
        if !self.queue.is_dividing() {
            self.unfinished = None;
        }
        self.memory.reclaim()?;
        change.confirm();
        Ok(())
    }

    fn cancel(&mut self, id: RequestId) {
        self.replies.remove(&id);
        self.queue.remove(id);
    }

    fn step(&mut self) -> Result<Activity> {
        if self.queue.is_empty() {
            // Its request may have been cancelled halfway.
            self.unfinished = None;
            return Ok(Activity::Idle);
        }
        self.progress.begin_work();
        let chunks = self.queue.next_step();
        let mut states: Vec<_> = chunks.iter().map(|chunk| self.state_for(chunk)).collect();
        let sequences = chunks.iter().zip(&mut states);
        let sequences = sequences.map(|(chunk, (cache, _))| (&chunk.tokens[..], cache)).collect();
        let token_types = chunks.iter().flat_map(|chunk| self.token_types(chunk)).collect();
        let hidden = executor::last_hidden_states(&self.model, sequences, token_types)?;

        let num_rows: usize = chunks.iter().map(|chunk| chunk.tokens.len()).sum();
        let mut rows = hidden.chunks_exact(hidden.len() / num_rows);
        let (mut finished, mut pooled) = (Vec::new(), Vec::new());
        for (chunk, (cache, mut pool)) in chunks.into_iter().zip(states) {
            for row in rows.by_ref().take(chunk.tokens.len()) {
                pool.add(row);
            }
            if chunk.is_last {
                finished.push(chunk);
                pooled.push(pool.finish());
            } else {
                self.unfinished = Some((cache, pool));
            }
        }
        for (chunk, values) in finished.iter().zip(executor::read_out(&self.model, pooled)?) {
            if let Some(reply) = self.replies.get_mut(&chunk.id)
                && reply.send(chunk.index, &values).is_break()
            {
                self.cancel(chunk.id);
            }
        }
        self.progress.advance();
        Ok(Activity::Busy)
    }

    fn fail_all(self, error: &GenerationError) {
        for mut reply in self.replies.into_values() {
            reply.fail(error.clone());
        }
    }
}

impl<T> Pooler<T> {
    /// Only an encoder has a second type, and its inputs are never divided.
    fn token_types(&self, chunk: &Chunk) -> impl Iterator<Item = u32> + use<T> {
        let reply = self.replies.get(&chunk.id);
        let second_text = reply.and_then(|reply| reply.second_texts.get(chunk.index).copied());
        (0..chunk.tokens.len()).map(move |at| u32::from(second_text.is_some_and(|it| at >= it)))
    }

    fn state_for(&mut self, chunk: &Chunk) -> (Cache, Pool) {
        if chunk.is_first {
            (Cache::default(), Pool::new(self.pooling))
        } else {
            self.unfinished.take().expect("only one input is partly done")
        }
    }
}

/// Its methods break when the request is over.
impl OpenReply {
    fn start(&mut self, num_done: usize) -> ControlFlow<()> {
        (self.sink)(GenerationEvent::Started { prompt_tokens: self.prompt_tokens })?;
        self.finish_if_done(num_done)
    }

    fn send(&mut self, input: usize, values: &[f32]) -> ControlFlow<()> {
        if !values.iter().all(|value| value.is_finite()) {
            let message = "the model's output is not a number; its weights may be corrupt";
            self.fail(GenerationError::new(ErrorKind::Internal, message));
            return ControlFlow::Break(());
        }
        let (index, logit) = (input as u32, f64::from(values[0]));
        let event = match self.output {
            Output::UnitVector { dimensions } => {
                let values = unit_vector(&values[..dimensions]);
                GenerationEvent::Embedding(Embedding { index, values })
            }
            // In 32 bits, the best documents would all get 1.
            Output::Probability => {
                GenerationEvent::Score { index, score: (1.0 + (-logit).exp()).recip() }
            }
            Output::Logit => GenerationEvent::Score { index, score: logit },
        };
        (self.sink)(event)?;
        self.finish_if_done(input + 1)
    }

    fn finish_if_done(&mut self, num_done: usize) -> ControlFlow<()> {
        if num_done < self.num_inputs {
            return ControlFlow::Continue(());
        }
        (self.sink)(GenerationEvent::Finished(Finish {
            reason: FinishReason::Stop,
            stop_sequence: None,
            tool_calls: Vec::new(),
            usage: Usage { prompt_tokens: self.prompt_tokens, ..Usage::default() },
            stats: Stats { peak_memory_bytes: executor::peak_bytes(), ..Stats::default() },
        }))?;
        ControlFlow::Break(())
    }

    fn fail_for_memory(&mut self, context_length: usize) {
        let message = format!(
            "not enough memory: an input has {} tokens, and the model now has room for \
             {context_length}; stop another model or program on its node, or shorten the input",
            self.longest_input
        );
        self.fail(GenerationError::new(ErrorKind::Unavailable, message));
    }

    fn fail(&mut self, error: GenerationError) {
        let _over = (self.sink)(GenerationEvent::Failed(error));
    }
}
