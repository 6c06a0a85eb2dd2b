mod cards;
mod ids;
mod json;
mod wire;
