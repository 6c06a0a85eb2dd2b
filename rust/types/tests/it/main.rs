mod cards;
mod generation;
mod ids;
mod json;
mod wire;
