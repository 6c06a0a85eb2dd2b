//! The job in progress: its prompts are encoded once, and then each picture is denoised and decoded.

use std::collections::VecDeque;
use std::time::Instant;

use exo_checkpoint::diffusion::Grid;
use exo_types::generation::{
    ErrorKind, GeneratedImage, GenerationError, GenerationEvent, ImageProgress, ImageStage,
};
use exo_types::trace::Category;

use crate::diffusion::courier::{Courier, Parcel};
use crate::diffusion::memory::Memory;
use crate::diffusion::preprocessor::Job;
use crate::diffusion::rank::Rank;
use crate::diffusion::sampler::{Advance, NotFinite, Sampler};
use crate::error::{Error, Result};
use crate::executor::diffusion::{Arrays, Decoding, Encoding, Ends, noise};
use crate::protocol::diffusion::{Cargo, Message, Pass, PictureSpec, Trip};
use crate::trace::Stopwatch;

/// What outlasts a job.
pub(super) struct Tools {
    pub(super) ends: Ends,
    pub(super) rank: Rank,
    pub(super) memory: Memory,
    pub(super) courier: Courier,
    /// Names the latest one.
    pub(super) pictures_opened: u64,
}

pub(super) enum Status {
    Busy,
    /// For the other ranks.
    Waiting,
    /// Done, or cancelled.
    Over,
}

pub(super) enum Fault {
    Request(GenerationError),
    Engine(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Engine(error)
    }
}

impl From<GenerationError> for Fault {
    fn from(error: GenerationError) -> Self {
        Self::Request(error)
    }
}

/// The encoders and the VAE keep nothing between requests, so the next one may still succeed.
fn only_this_request(error: Error) -> GenerationError {
    GenerationError::new(ErrorKind::Internal, error.to_string())
}

pub(super) struct Running {
    pub(super) job: Job,
    encoding: Option<Encoding>,
    /// By prompt, once they are encoded.
    conditions: Vec<Arrays>,
    denoising: Option<Denoising>,
    /// Of the picture in progress, in order.
    to_decode: VecDeque<Decode>,
    /// Of that picture, which may have been begun again.
    previews_taken: u32,
    /// When the picture before it was delivered.
    since: Instant,
}

/// While this exists, the picture is open on every rank.
struct Denoising {
    sampler: Sampler,
    is_patched: bool,
}

struct Decode {
    latents: Vec<f32>,
    /// Unset for the final picture.
    partial_index: Option<u32>,
    begun: Option<Decoding>,
}

impl Running {
    pub(super) fn new(mut job: Job, tools: &mut Tools) -> Self {
        if let Some(recording) = &mut job.recording {
            recording.mark("in the queue".into(), Category::Queueing);
        }
        tools.rank.expect(job.extent.tokens());
        let encoding = Some(Encoding::new(std::mem::take(&mut job.prompts)));
        let running = Self { encoding, ..Self::encoded(job, Vec::new()) };
        running.report(tools, ImageStage::Encoding, 0);
        running
    }

    pub(super) fn encoded(job: Job, conditions: Vec<Arrays>) -> Self {
        Self {
            job,
            encoding: None,
            conditions,
            denoising: None,
            to_decode: VecDeque::new(),
            previews_taken: 0,
            since: Instant::now(),
        }
    }

    /// Does one short piece of work.
    pub(super) fn advance(&mut self, tools: &mut Tools) -> Result<Status, Fault> {
        if self.job.reply.is_over() || self.job.remaining.is_empty() {
            return Ok(Status::Over);
        }
        if self.encoding.is_some() {
            self.encode(tools)?;
        } else if !self.to_decode.is_empty() && !tools.rank.is_within_pass() {
            self.decode(tools)?;
        } else if self.denoising.is_none() {
            self.open(tools)?;
        } else if !tools.rank.has_work() {
            return Ok(Status::Waiting);
        } else if let Some((trip, velocity)) = tools.rank.step()? {
            return self.on_return(tools, trip, &velocity, Instant::now());
        }
        Ok(Status::Busy)
    }

    fn encode(&mut self, tools: &Tools) -> Result<(), GenerationError> {
        // The budgets may have shrunk while it waited.
        tools.memory.grant(&self.job.plan, &self.job.extent)?;
        let (began, encoding) = (Instant::now(), self.encoding.as_mut().expect("it is encoding"));
        if let Some(conditions) = tools.ends.encode(encoding).map_err(only_this_request)? {
            (self.conditions, self.encoding) = (conditions, None);
        }
        self.record("encoding", began);
        Ok(())
    }

    fn open(&mut self, tools: &mut Tools) -> Result<(), Fault> {
        let Job { plan, extent, .. } = &self.job;
        let grant = tools.memory.grant(plan, extent)?;
        let picture = PictureSpec {
            extent: extent.clone(),
            embedded_guidance: plan.embedded_guidance,
            spare_bytes: grant.spare_bytes,
        };
        let rank = &mut tools.rank;
        rank.open(&picture)?;
        let mut for_second_half = Arrays::default();
        for (prompt, conditions) in self.conditions.iter().cloned().enumerate() {
            if rank.computes(prompt) {
                rank.stage.condition(prompt, conditions)?;
            } else {
                for_second_half = conditions;
            }
        }
        let message = Message::Open { picture, conditions: for_second_half.describe() };
        rank.send_with(&message, &for_second_half)?;
        tools.pictures_opened += 1;

        let (tokens, width) = (Grid::of(plan.size).tokens(), tools.memory.transformer.token_width);
        let num_patches = if grant.is_patched { rank.layout.stages() } else { 1 };
        let sampler = Sampler::new(plan, noise(self.seed(), tokens, width)?, num_patches);
        dispatch(tools, &sampler, sampler.first_passes())?;
        self.denoising = Some(Denoising { sampler, is_patched: grant.is_patched });
        self.report(tools, ImageStage::Denoising, 0);
        Ok(())
    }

    /// Takes a prediction that has been round the ring.
    pub(super) fn on_return(
        &mut self,
        tools: &mut Tools,
        Trip { picture, pass, timings, .. }: Trip,
        velocity: &Arrays,
        returned: Instant,
    ) -> Result<Status, Fault> {
        let denoising = self.denoising.as_mut().filter(|_| picture == tools.pictures_opened);
        let Some(Denoising { sampler, .. }) = denoising else { return Ok(Status::Busy) };
        if let Some(recording) = &mut self.job.recording {
            let kind = if pass.tokens.is_some() { "async" } else { "sync" };
            recording.on_pass(format!("{kind} {}", pass.step), timings, returned);
        }
        let advance = sampler.on_velocity(&pass, velocity.to_floats()?);
        let Advance { passes, ended_step } = advance.map_err(|NotFinite| {
            let message = "the model's output is not a number; its weights may be corrupt";
            GenerationError::new(ErrorKind::Internal, message)
        })?;
        dispatch(tools, sampler, passes)?;
        let Some(step) = ended_step else { return Ok(Status::Busy) };

        let is_last = step + 1 == self.job.plan.steps;
        let partial_index = self.previews_taken;
        if is_last || self.job.plan.preview_steps.get(partial_index as usize) == Some(&step) {
            self.previews_taken += 1;
            let (latents, partial_index) =
                (sampler.latents().to_vec(), (!is_last).then_some(partial_index));
            self.to_decode.push_back(Decode { latents, partial_index, begun: None });
        }
        self.report(tools, ImageStage::Denoising, step + 1);
        if is_last {
            self.close(tools)?;
        }
        Ok(Status::Busy)
    }

    fn decode(&mut self, tools: &Tools) -> Result<(), GenerationError> {
        let (began, plan) = (Instant::now(), &self.job.plan);
        let mut decode = self.to_decode.pop_front().expect("there are latents to decode");
        let mut decoding = match decode.begun.take() {
            Some(begun) => begun,
            None => {
                if decode.partial_index.is_none() {
                    self.report(tools, ImageStage::Decoding, plan.steps);
                }
                let started = tools.ends.start_decoding(&decode.latents, Grid::of(plan.size));
                started.map_err(only_this_request)?
            }
        };
        let decoded = tools.ends.decode(&mut decoding).map_err(only_this_request)?;
        self.record(if decode.partial_index.is_some() { "preview" } else { "decoding" }, began);
        let Some(pixels) = decoded else {
            self.to_decode.push_front(Decode { begun: Some(decoding), ..decode });
            return Ok(());
        };
        let Job { plan, format, compression, reply, .. } = &self.job;
        let image = GeneratedImage {
            index: self.index(),
            base64: String::new(),
            format: *format,
            size: plan.size,
            seed: self.seed(),
            steps: plan.steps,
            seconds: self.since.elapsed().as_secs_f64(),
        };
        let partial = decode.partial_index.map(|index| (index, plan.preview_steps.len() as u32));
        let parcel = Parcel { pixels, image, compression: *compression, partial };
        tools.courier.send_picture(reply, parcel);
        if partial.is_none() {
            self.job.remaining.pop_front();
            (self.previews_taken, self.since) = (0, Instant::now());
        }
        Ok(())
    }

    /// A budget has changed. A picture that no longer has room for its kept keys begins again,
    /// and is then exact.
    pub(super) fn refit(&mut self, tools: &mut Tools) -> Result<Status, Fault> {
        if self.job.remaining.is_empty() {
            return Ok(Status::Over);
        }
        let Job { plan, extent, .. } = &self.job;
        if self.to_decode.back().is_some_and(|decode| decode.partial_index.is_none()) {
            // The other ranks are done with this picture, and the next is judged when it opens.
            tools.memory.spare_bytes_of(0, plan, extent, false)?;
            return Ok(Status::Busy);
        }
        let grant = tools.memory.grant(plan, extent)?;
        if !grant.is_patched && self.denoising.as_ref().is_some_and(|it| it.is_patched) {
            self.close(tools)?;
        }
        Ok(Status::Busy)
    }

    fn close(&mut self, tools: &mut Tools) -> Result<()> {
        if self.denoising.take().is_some() {
            tools.rank.send(&Message::Close)?;
            tools.rank.close()?;
        }
        Ok(())
    }

    /// Frees all that it holds, on every rank.
    pub(super) fn stop(mut self, tools: &mut Tools) -> Result<Job> {
        self.close(tools)?;
        let Self { job, encoding, conditions, to_decode, .. } = self;
        drop((encoding, conditions, to_decode));
        tools.rank.reclaim()?;
        Ok(job)
    }

    /// Of the picture in progress.
    fn index(&self) -> u32 {
        self.job.remaining[0]
    }

    fn seed(&self) -> u64 {
        self.job.seed.wrapping_add(self.index().into())
    }

    fn report(&self, tools: &Tools, stage: ImageStage, steps_done: u32) {
        let (index, steps) = (self.index(), self.job.plan.steps);
        let progress = ImageProgress { index, stage, steps_done, steps };
        tools.courier.send(&self.job.reply, GenerationEvent::ImageProgress(progress));
    }

    fn record(&mut self, name: &'static str, began: Instant) {
        if let Some(recording) = &mut self.job.recording {
            recording.on_slice(name, Category::Compute, began);
        }
    }
}

/// Queues each pass here, or sends it to the second half.
fn dispatch(tools: &mut Tools, sampler: &Sampler, passes: Vec<Pass>) -> Result<()> {
    for pass in passes {
        let (latents, now) = (Arrays::from_floats([sampler.latents_of(&pass)]), Instant::now());
        let picture = tools.pictures_opened;
        let mut trip = Trip { picture, pass, cargo: Cargo::Latents, timings: Vec::new() };
        if tools.rank.computes(trip.pass.prompt) {
            tools.rank.push(trip, latents, now);
        } else {
            trip.timings.push(Stopwatch::passed_on(now));
            tools.rank.send_with(&Message::Pass { trip, arrays: latents.describe() }, &latents)?;
        }
    }
    Ok(())
}
