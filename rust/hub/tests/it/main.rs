mod catalog;
mod checkpoint;
mod download;
mod fixtures;
mod folders;
mod mock_hub;
mod peers;
