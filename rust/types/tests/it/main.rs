mod cards;
mod generation;
mod ids;
mod json;
mod request_limits;
mod wire;
