mod calls;
mod files;
mod fixtures;
mod guides;
mod prompts;
mod replies;
mod round_trips;
