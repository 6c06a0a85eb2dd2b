//! The one type that zenoh takes from `stabby`: a string with a stable ABI, for comparing its
//! version with a plugin's. exo loads no zenoh plugin, so a plain `&str` serves, and every build is
//! spared half a minute of one core.

pub mod str {
    pub type Str<'a> = &'a str;
}
