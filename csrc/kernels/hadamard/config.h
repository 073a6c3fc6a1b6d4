// How the rows are shared among threads, and why. No choice here changes a bit of the result.
#pragma once

#include "kernels/common/casts.h"
#include "kernels/hadamard/hadamard.h"
#include "runtime/tune.h"

namespace tilewright::hadamard {

// A team is 32 lanes. Each holds 8 neighbours of each of the team's chunks, which follow one another.
inline constexpr int kTeamLanes = 32;
inline constexpr int kLaneCols = 8;
inline constexpr int kChunkCols = kTeamLanes * kLaneCols;
inline constexpr int kMaxChunks = 4;
inline constexpr int kRunCols = kMaxChunks * kChunkCols;
inline constexpr int kMaxTeams = kMaxBlock / kRunCols;

enum class Config {
  kShort,      // one chunk a team: spreads a few rows over many multiprocessors, and wastes least on narrow ones
  kLong,       // four: two more butterflies stay within a thread
  kAnyLayout,  // four, moved element by element
};

TW_HOST_DEVICE constexpr int chunks_of(Config config) { return config == Config::kShort ? 1 : kMaxChunks; }

// A block takes one piece of `slots` rows at a time. Every piece of a norm reads the whole row, for its mean square.
struct Plan {
  Config config;
  int teams;  // for each row
  int slots;
  int64_t pieces;
  int64_t row_blocks;
  int threads;

  int piece_cols() const { return teams * chunks_of(config) * kChunkCols; }
};

inline bool is_aligned(const Transform& problem) {
  const auto aligned = [&](const Plane& plane, int64_t rows, int bytes) {
    return row_alignment(plane, 1, rows, problem.cols, bytes) >= smaller(kLaneCols * bytes, 16);
  };
  const int bytes = element_bytes(problem.element);
  return problem.cols % kLaneCols == 0 && aligned(problem.x, problem.rows, bytes) &&
         aligned(problem.other, problem.rows, bytes) &&
         aligned(problem.weight, 1, element_bytes(problem.weight_element)) &&
         aligned({problem.signs.data, 0, problem.signs.stride, 0}, 1, problem.signs.bytes);
}

// Takes a problem that is not empty.
inline Plan plan_for(const Transform& problem, const DeviceInfo& device) {
  const bool few = problem.rows * ceil_div(problem.cols, kRunCols) <= tune("H_FEW", 4) * device.multiprocessors;
  const bool is_short = (few || problem.cols <= kRunCols / 2) && problem.block <= kMaxTeams * kChunkCols;
  Plan plan{};
  plan.config = !is_aligned(problem) ? Config::kAnyLayout : is_short ? Config::kShort : Config::kLong;

  const int team_cols = chunks_of(plan.config) * kChunkCols, teams_per_run = ceil_div(problem.block, team_cols);
  const int64_t row_teams = ceil_div(problem.cols, team_cols);
  const int most_teams = larger(teams_per_run, tune("H_TEAMS", is_norm(problem.source) ? kMaxTeams : kMaxTeams / 2));
  plan.pieces = ceil_div(row_teams, most_teams);
  plan.teams = round_up(ceil_div(row_teams, plan.pieces), teams_per_run);
  plan.slots = at_most(problem.rows, larger(kMaxTeams / 2 / plan.teams, 1));
  plan.threads = round_up(plan.slots * plan.teams * kTeamLanes, device.amd ? 64 : 32);

  // Blocks stay for many rows, so that the weight and the signs are read once.
  const int resident_threads = tune("H_RESIDENT", plan.config == Config::kShort ? 1280 : 640);
  const int64_t resident = int64_t{device.multiprocessors} * (resident_threads / plan.threads);
  plan.row_blocks = smaller(ceil_div(problem.rows, plan.slots), larger<int64_t>(resident / plan.pieces, 1));
  return plan;
}

}  // namespace tilewright::hadamard
