// A stream: the time loops of forward.h, with their scratch memory and biases kept between calls.
#include "cpu/forward.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {
namespace {

template <class T>
class LayerStream final : public Stream {
 public:
  LayerStream(const Forward& pass, int threads) : pass_(pass), sequences_(pass) {
    for (int64_t i = 0; i < pass.layers; ++i) layers_.push_back({pass_, sequences_, i, {}});
    plan_ = plan_stream(layers_.back().problem(false, pass.prepacked), single_step_of<T>(pass),
                        this_machine(threads));
    outputs_.resize(pass.layers);
    workers_.reserve(pass.layers);
    while (std::ssize(workers_) < pass.layers) workers_.emplace_back(plan_.plan);
    // Layers take turns on pieces of a long chunk, each for long enough to use its weights again.
    piece_ = pass.layers == 1 ? INT64_MAX : std::max<int64_t>(16, 256 / pass.batch);
    scratch_.allocate([&] {
      pass_.h0 = rows_for(pass.layers), pass_.h_n = rows_for(pass.layers);
      for (int64_t i = 0; i < pass.layers; ++i) {
        if (i < pass.layers - 1) outputs_[i] = i < 2 ? rows_for(piece_) : outputs_[i - 2];
        if (i > 0) layers_[i].input = outputs_[i - 1];
        workers_[i].carve(scratch_, ForwardWork<T>{pass_, layers_[i], outputs_[i]});
      }
    });
    // Touching every page now keeps their faults out of the first call.
    scratch_.touch();
    set_state({});
    for (auto& workers : workers_) {
      for (ForwardSlice<T>& slice : workers.slices()) slice.load_weights(0);
    }
    pass_.weights = {};  // the stream may outlive them
  }

  void process(const Tensor& input, const Tensor& output, int64_t steps) override {
    for (int64_t done = 0; done < steps; done += pass_.steps) {
      pass_.steps = std::min(piece_, steps - done);
      sequences_.set_steps(pass_.steps);
      layers_.front().input = input.from(done, 0, 0);
      outputs_.back() = output.from(done, 0, 0);
      const auto run = [&](Team& team, ForwardSlice<T>* first_layers, const Job& job) {
        const int64_t first = first_layers - workers_[0].slices().data();
        for (auto& workers : workers_) {
          run_job(team, &workers.slices()[first], job, sequences_, plan_.plan);
        }
      };
      // A short call does the work of all teams on this thread, which gives the same bits.
      const bool launches = pass_.steps >= plan_.steps_for_threads;
      workers_[0].run(sequences_, 1, run, launches);
      std::swap(pass_.h0, pass_.h_n);
    }
  }

  void get_state(const Tensor& to) const override {
    for (int64_t i = 0; i < pass_.layers; ++i) {
      write_rows(state_of(i), pass_.hidden, {to.from(i, 0, 0), pass_.batch});
    }
  }

  void set_state(const Tensor& from) override {
    for (int64_t i = 0; i < pass_.layers; ++i) {
      read_rows({from.from(i, 0, 0), pass_.batch}, pass_.hidden, state_of(i));
    }
  }

  void reset(int64_t sequence) override {
    for (int64_t i = 0; i < pass_.layers; ++i) std::fill_n(state_of(i)[sequence], pass_.hidden, 0);
  }

 private:
  // (count, B, H), with padded rows.
  Tensor rows_for(int64_t count) {
    const Matrix<T> rows = scratch_.matrix<T>(count * pass_.batch, pass_.hidden);
    return {rows.data, kDtype<T>, {pass_.batch * rows.pitch, rows.pitch, 1}};
  }

  Matrix<T> state_of(int64_t layer) const { return in_place<T>(pass_.h0.from(layer, 0, 0)); }

  Forward pass_;  // its h0 is the state, and its h_n the room for the next one
  Sequences sequences_;
  StreamPlan plan_;
  int64_t piece_;  // in steps
  Scratch scratch_;
  // For each layer.
  std::vector<Layer<T>> layers_;
  std::vector<Tensor> outputs_;
  std::vector<Workers<ForwardSlice<T>>> workers_;
};

}  // namespace

std::unique_ptr<Stream> open_stream(const Forward& pass, int threads) {
  if (pass.compute_dtype() == Dtype::float64) {
    return std::make_unique<LayerStream<double>>(pass, threads);
  }
  return std::make_unique<LayerStream<float>>(pass, threads);
}

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
