mod calls;
mod files;
mod fixtures;
mod guides;
mod prompts;
mod replies;
