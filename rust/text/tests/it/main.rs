mod calls;
mod constraints;
mod files;
mod fixtures;
mod prompts;
mod replies;
mod round_trips;
