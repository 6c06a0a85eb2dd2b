//! Python's views of `exo_net`: topics, last values and storage, without the rest of a node.

mod member;
mod receive;
mod session;
mod storage;
mod topics;
mod values;

use pyo3::prelude::*;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<topics::NetworkingHandle>()?;
    module.add_class::<topics::FromSwarm>()?;
    topics::limit_match_args(module.py())?;
    module.add_class::<session::SessionHandle>()?;
    module.add_class::<values::LVPublisher>()?;
    module.add_class::<values::LVSubscriber>()?;
    module.add_class::<values::LVAggregator>()?;
    module.add_class::<storage::Storage>()?;
    module.add_class::<storage::StorageGetter>()
}
