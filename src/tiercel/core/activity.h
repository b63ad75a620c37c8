#pragma once

#include <chrono>

// The signs by which other ranks tell a slow process from one that is stuck. They wait for as long
// as these keep coming. Any thread may give one, for the cost of reading the clock.

namespace tiercel {

/// A piece of work has ended, such as an operation or a write. A poll that found nothing is none.
void note_progress();

/// The process will wait for so long on purpose, as for storage to come back.
void note_pause(std::chrono::duration<double> time);

/// Whether there was progress, or a pause went on, after `moment`.
bool was_active_since(std::chrono::steady_clock::time_point moment);

}  // namespace tiercel
