// See gloo_wrapper.h. Gloo's sums are templates, so build this with every optimization.

#include "gloo_wrapper.h"

#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/allreduce_bcube.h>
#include <gloo/allreduce_halving_doubling.h>
#include <gloo/allreduce_ring.h>
#include <gloo/allreduce_ring_chunked.h>
#include <gloo/broadcast.h>
#include <gloo/math.h>
#include <gloo/reduce_scatter.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/rendezvous/prefix_store.h>
#include <gloo/transport/tcp/device.h>

struct wrapper {
    std::function<void()> run;
};

namespace {

using context_pointer = std::shared_ptr<gloo::Context>;
using reduction = void (*)(void *, const void *, const void *, size_t);

// A device has a thread that wakes every few milliseconds, so all algorithms share one.
context_pointer connect(const job *work, wrapper_algorithm algorithm) {
    static auto device = gloo::transport::tcp::CreateDevice(work->host);
    gloo::rendezvous::FileStore files(work->folder);
    gloo::rendezvous::PrefixStore store(std::to_string(algorithm), files);
    // AllreduceBcube sums wrongly unless the size is a power of the base.
    int base = __builtin_popcount(work->size) == 1 ? 2 : work->size;
    auto context = std::make_shared<gloo::rendezvous::Context>(work->rank, work->size, base);
    context->connectFullMesh(store, device);
    return context;
}

std::function<void()> by_function(const context_pointer &context, const job *work,
                                  gloo::AllreduceOptions::Algorithm algorithm,
                                  reduction reduce = gloo::sum<float>) {
    auto options = std::make_shared<gloo::AllreduceOptions>(context);
    options->setAlgorithm(algorithm);
    options->setOutput(work->data, work->count);
    options->setReduceFunction(reduce);
    return [options] { gloo::allreduce(*options); };
}

std::function<void()> broadcast(const context_pointer &context, const job *work) {
    auto options = std::make_shared<gloo::BroadcastOptions>(context);
    options->setOutput(work->data, work->count);
    options->setRoot(0);
    return [options] { gloo::broadcast(*options); };
}

std::function<void()> gather(const context_pointer &context, const job *work) {
    auto options = std::make_shared<gloo::AllgatherOptions>(context);
    size_t share = work->count / work->size;
    options->setInput(work->data + share * work->rank, share);
    options->setOutput(work->out, work->count);
    return [options] { gloo::allgather(*options); };
}

template <typename Algorithm, typename... More>
std::function<void()> by_class(const context_pointer &context, const job *work, More... more) {
    auto algorithm = std::make_shared<Algorithm>(context, std::vector<float *>{work->data},
                                                 static_cast<int>(work->count), more...);
    return [algorithm] { algorithm->run(); };
}

} // namespace

wrapper *wrapper_open(const job *work, wrapper_algorithm algorithm) {
    context_pointer context = connect(work, algorithm);
    switch (algorithm) {
    case WRAPPER_RING:
        return new wrapper{by_function(context, work, gloo::AllreduceOptions::Algorithm::RING)};
    case WRAPPER_BCUBE:
        return new wrapper{by_function(context, work, gloo::AllreduceOptions::Algorithm::BCUBE)};
    case WRAPPER_RING_WHOLE:
        return new wrapper{by_class<gloo::AllreduceRing<float>>(context, work)};
    case WRAPPER_RING_CHUNKED:
        return new wrapper{by_class<gloo::AllreduceRingChunked<float>>(context, work)};
    case WRAPPER_HALVING_DOUBLING:
        return new wrapper{by_class<gloo::AllreduceHalvingDoubling<float>>(context, work)};
    case WRAPPER_MIN:
        return new wrapper{
            by_function(context, work, gloo::AllreduceOptions::Algorithm::RING, gloo::min<float>)};
    case WRAPPER_MAX:
        return new wrapper{
            by_function(context, work, gloo::AllreduceOptions::Algorithm::RING, gloo::max<float>)};
    case WRAPPER_BROADCAST:
        return new wrapper{broadcast(context, work)};
    case WRAPPER_GATHER:
        return new wrapper{gather(context, work)};
    case WRAPPER_SCATTER:
        return new wrapper{by_class<gloo::ReduceScatterHalvingDoubling<float>>(
            context, work,
            std::vector<int>(work->size, static_cast<int>(work->count / work->size)))};
    default:
        return new wrapper{by_class<gloo::AllreduceBcube<float>>(context, work)};
    }
}

void wrapper_run(wrapper *self) {
    self->run();
}

void wrapper_close(wrapper *self) {
    delete self;
}
