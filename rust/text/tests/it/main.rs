mod calls;
mod files;
mod fixtures;
mod prompts;
mod replies;
