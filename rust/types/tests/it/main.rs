mod cards;
mod conventions;
mod generation;
mod ids;
mod images;
mod json;
mod request_limits;
mod wire;
